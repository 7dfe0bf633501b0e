<script lang="ts">
  import { session } from "./session.svelte";

  const NUMBERS = [
    { key: "temperature", label: "Temperature", min: 0, max: 5, step: 0.05 },
    { key: "top_p", label: "Top-p", min: 0, max: 1, step: 0.01 },
    { key: "top_k", label: "Top-k", min: 0, step: 1 },
    { key: "max_tokens", label: "Most tokens", min: 1, step: 1 },
    { key: "seed", label: "Seed", min: 0, step: 1 },
  ] as const;
</script>

<section class="card small" aria-label="Settings">
  <label class="wide">System message<textarea rows="2" bind:value={session.settings.system}></textarea></label>
  {#each NUMBERS as { key, label, ...limits }}
    <label>{label}<input type="number" placeholder="default" {...limits} bind:value={session.settings[key]} /></label>
  {/each}
  <label>
    Thinking
    <select
      bind:value={
        () => session.settings.enable_thinking ?? null, (choice) => (session.settings.enable_thinking = choice)
      }
    >
      <option value={null}>default</option>
      <option value={true}>on</option>
      <option value={false}>off</option>
    </select>
  </label>
  <label class="wide tick">
    <input type="checkbox" bind:checked={session.settings.logprobs} /> Record token probabilities
  </label>
</section>

<style>
  section {
    display: grid;
    grid-template-columns: repeat(auto-fit, minmax(6rem, 1fr));
    gap: 0.6rem;
  }
  label {
    display: flex;
    flex-direction: column;
    gap: 0.2rem;
    min-width: 0;
  }
  .wide {
    grid-column: 1 / -1;
  }
  .tick {
    flex-direction: row;
    gap: 0.5rem;
    align-items: center;
  }
</style>
