<script lang="ts">
  let { text }: { text: string } = $props();
  let isCopied = $state(false);

  // navigator.clipboard exists only on HTTPS and localhost, and a node on another machine is neither.
  function copy() {
    const write = (event: ClipboardEvent) => {
      event.clipboardData?.setData("text/plain", text);
      event.preventDefault();
    };
    document.addEventListener("copy", write, { once: true });
    isCopied = document.execCommand("copy");
    document.removeEventListener("copy", write);
    setTimeout(() => (isCopied = false), 1500);
  }
</script>

<button class="quiet" onclick={copy} aria-live="polite">{isCopied ? "Copied" : "Copy"}</button>
