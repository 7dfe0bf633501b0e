<script lang="ts" module>
  let highlight = $state<(code: string, language: string) => string>();
</script>

<script lang="ts">
  import Copy from "./Copy.svelte";

  let { code, language = "", isGrowing = false }: { code: string; language?: string; isGrowing?: boolean } = $props();
  // Highlighting starts afresh each time, so a long block waits until it is whole.
  const LONGEST_WHILE_GROWING = 2000;
  const html = $derived(isGrowing && code.length > LONGEST_WHILE_GROWING ? "" : highlight?.(code, language));
  import("../lib/highlight").then((loaded) => (highlight = loaded.highlight));
</script>

<div class="code">
  <div class="row spread small muted"><span>{language}</span><Copy text={code} /></div>
  <!-- svelte-ignore a11y_no_noninteractive_tabindex -->
  <pre tabindex="0"><code
      >{#if html}{@html html}{:else}{code}{/if}</code
    ></pre>
</div>

<style>
  .code {
    background: var(--sunken);
    border-radius: 8px;
    min-width: 0;
  }
  .row {
    padding: 0.2rem 0.3rem 0 0.8rem;
  }
  pre {
    margin: 0;
    padding: 0.1rem 0.8rem 0.8rem;
    overflow-x: auto;
    font-size: 0.95rem;
    line-height: 1.5;
  }
  pre :global {
    .hljs-keyword,
    .hljs-literal,
    .hljs-name {
      color: var(--series-3);
    }
    .hljs-string,
    .hljs-addition {
      color: var(--accent);
    }
    .hljs-number,
    .hljs-built_in,
    .hljs-type,
    .hljs-deletion {
      color: var(--series-2);
    }
    .hljs-title,
    .hljs-attr,
    .hljs-section {
      color: var(--series-1);
    }
    .hljs-comment,
    .hljs-meta {
      color: var(--muted);
    }
  }
</style>
