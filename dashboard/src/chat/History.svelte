<script lang="ts">
  import { attempt, saveFile } from "../lib/api.svelte";
  import { exported, importFile, loadAll, titleOf, type Conversation } from "./conversations";
  import { session } from "./session.svelte";

  let { onopen }: { onopen: () => void } = $props();
  let picker: HTMLInputElement;

  function open(conversation?: Conversation) {
    session.open(conversation);
    onopen();
  }

  async function importChosen() {
    const file = picker.files![0];
    picker.value = "";
    await importFile(file);
    session.all = await loadAll();
  }

  const exportAll = async () =>
    saveFile("covey-conversations.json", new Blob([exported(await loadAll())], { type: "application/json" }));
  const remove = (each: Conversation) =>
    confirm(`Delete “${titleOf(each)}”?`) && attempt(() => session.delete(each.id));
</script>

<button onclick={() => open()}>New chat</button>
<ul class="plain" aria-label="Conversations">
  {#each session.all as each (each.id)}
    <li>
      <button class="choice" aria-current={each.id === session.id} onclick={() => open(each)}>{titleOf(each)}</button>
      <button class="quiet" aria-label="Delete {titleOf(each)}" onclick={() => remove(each)}>✕</button>
    </li>
  {:else}
    <li class="small muted">Conversations are kept in this browser.</li>
  {/each}
</ul>
<div class="row">
  <button class="quiet" disabled={!session.all.length} onclick={() => attempt(exportAll)}>Export</button>
  <button class="quiet" onclick={() => picker.click()}>Import</button>
  <input type="file" accept=".json" hidden bind:this={picker} onchange={() => attempt(importChosen)} />
</div>

<style>
  ul {
    flex: 1;
    overflow-y: auto;
    padding: 4px;
    margin: -4px;
  }
  li {
    display: flex;
    align-items: center;
  }
  .choice {
    flex: 1;
    white-space: nowrap;
    overflow: hidden;
    text-overflow: ellipsis;
  }
</style>
