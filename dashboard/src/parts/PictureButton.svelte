<script lang="ts">
  import { PICTURE_TYPES } from "../lib/pictures";

  let {
    label,
    multiple = false,
    onchoose,
  }: { label: string; multiple?: boolean; onchoose: (files: File[]) => void } = $props();
  let input: HTMLInputElement;

  function chosen() {
    onchoose([...input.files!]);
    input.value = "";
  }
</script>

<button type="button" onclick={() => input.click()}>{label}</button>
<input type="file" hidden accept={PICTURE_TYPES} {multiple} bind:this={input} onchange={chosen} />
