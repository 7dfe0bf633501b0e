<script lang="ts">
  import Meter from "../parts/Meter.svelte";
  import type { TokenScore } from "./conversations";

  let { scores }: { scores: TokenScore[] } = $props();
  let at = $state(0);
  const percent = (logprob: number) => `${(100 * Math.exp(logprob)).toFixed(1)}%`;
  const tone = (logprob: number) => (logprob < Math.log(0.2) ? "bad" : logprob < Math.log(0.6) ? "warn" : "");
</script>

<!-- svelte-ignore a11y_click_events_have_key_events, a11y_no_static_element_interactions (the slider does the same) -->
<p>
  {#each scores as score, index}<span
      class={[tone(score.logprob), { chosen: index === at }]}
      title={percent(score.logprob)}
      onclick={() => (at = index)}
    >
      {score.token}
    </span>{/each}
</p>
<div class="card stack">
  <label class="row small muted">
    Token {at + 1} of {scores.length}<input type="range" max={scores.length - 1} bind:value={at} />
  </label>
  {#each scores[at]?.top_logprobs ?? [] as { token, logprob }}
    <Meter label={JSON.stringify(token)} note={percent(logprob)} fraction={Math.exp(logprob)} />
  {/each}
</div>

<style>
  p {
    white-space: pre-wrap;
    overflow-wrap: anywhere;
    line-height: 1.7;
  }
  span {
    cursor: pointer;
    border-radius: 3px;
  }
  .chosen {
    outline: 2px solid var(--accent);
  }
  input {
    flex: 1;
    padding: 0;
    accent-color: var(--accent);
  }
  .stack {
    gap: 0.4rem;
  }
</style>
