<script lang="ts">
  import { GrowingText } from "../lib/markdown";
  import Tokens from "./Tokens.svelte";

  let { text, isGrowing = false }: { text: string; isGrowing?: boolean } = $props();
  const growing = new GrowingText();
  const tokens = $derived(growing.tokens(text).filter((token) => token.type !== "space"));
  // Groups that are out of sight are skipped. Otherwise each new word costs the browser a pass over the whole reply.
  const GROUP = 10;
  const groups = $derived(Math.ceil(tokens.length / GROUP));
</script>

<div class="prose">
  {#each { length: groups }, index}
    <div class={["group", { resting: isGrowing && index < groups - 2 }]}>
      <Tokens tokens={tokens.slice(index * GROUP, (index + 1) * GROUP)} isGrowing={isGrowing && index === groups - 1} />
    </div>
  {/each}
</div>

<style>
  .prose {
    overflow-wrap: anywhere;
    min-width: 0;
    line-height: 1.6;
  }
  .group {
    display: flow-root;
    contain-intrinsic-block-size: auto 30rem;
  }
  .resting {
    content-visibility: auto;
  }
  .prose :global {
    p,
    ul,
    ol,
    blockquote,
    .scrolls,
    .code,
    .heading {
      margin: 0.6em 0;
    }
    .group > :first-child {
      margin-top: 0;
    }
    .group:last-child > :last-child {
      margin-bottom: 0;
    }
    .heading {
      font-weight: 650;
      font-size: 1.1em;
      margin-top: 1em;
    }
    :not(pre) > code {
      background: var(--sunken);
      border-radius: 4px;
      padding: 0.1em 0.3em;
    }
    blockquote {
      border-left: 3px solid var(--line);
      padding-left: 1em;
      color: var(--muted);
    }
    .scrolls {
      overflow-x: auto;
    }
    table {
      border-collapse: collapse;
      overflow-wrap: normal;
    }
    th,
    td {
      border: 1px solid var(--line);
      padding: 0.3em 0.7em;
      text-align: left;
    }
    hr {
      border: 0;
      border-top: 1px solid var(--line);
    }
    math {
      font-size: 1.1em;
    }
  }
</style>
