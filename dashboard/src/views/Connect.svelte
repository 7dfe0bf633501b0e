<script lang="ts">
  import manual from "../../../docs/clients.md?raw";
  import { access } from "../lib/api.svelte";
  import Markdown from "../parts/Markdown.svelte";
  import ModelPicker from "../parts/ModelPicker.svelte";

  const clients = manual
    .split(/^## /m)
    .slice(1)
    .map((section) => ({
      name: section.slice(0, section.indexOf("\n")),
      // The manual wraps its prose, and here a line break would show.
      text: section
        .slice(section.indexOf("\n"))
        .replace(/```[^]*?```|(?<=.)\n(?=.)/g, (found) => (found === "\n" ? " " : found)),
    }));
  let client = $state.raw(clients[0]);
  let model = $state("");
  let showsKey = $state(false);

  // A file's name goes into commands that people paste, so one that a shell would act on is left for them to quote.
  const plainly = (value: string, otherwise: string) => (/^[\w./:+@=-]+$/.test(value) ? value : otherwise);
  const values = $derived<Record<string, string>>({
    "http://localhost:52415": location.origin,
    MODEL: plainly(model, "MODEL"),
    KEY: access.key ? plainly(showsKey ? access.key : "", "KEY") : "none",
  });
  const text = $derived(client.text.replace(/http:\/\/localhost:52415|\b(MODEL|KEY)\b/g, (name) => values[name]));
</script>

<div class="page">
  <h1>Connect</h1>
  <p class="muted">This node speaks the OpenAI, Anthropic and Ollama APIs at <code>{location.origin}</code>.</p>
  <div class="row">
    <ModelPicker bind:value={model} />
    {#if access.key}<label class="row small">
        <input type="checkbox" bind:checked={showsKey} /> Fill in my API key
      </label>{/if}
  </div>
  <div class="row" role="group" aria-label="Client">
    {#each clients as each}
      <button class={{ primary: each === client }} aria-pressed={each === client} onclick={() => (client = each)}>
        {each.name}
      </button>
    {/each}
  </div>
  <section class="card" aria-label={client.name}><Markdown {text} /></section>
</div>
