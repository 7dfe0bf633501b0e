<script lang="ts">
  import { attempt, call, explain } from "../lib/api.svelte";
  import { cluster } from "../lib/cluster.svelte";
  import { bytes, counted } from "../lib/format";
  import { untag, type Model, type State } from "../lib/shapes";
  import Downloads from "../parts/Downloads.svelte";
  import InstanceCard from "../parts/InstanceCard.svelte";
  import Previews from "../parts/Previews.svelte";

  let { snapshot }: { snapshot: State } = $props();
  let query = $state("");
  let onlyFitting = $state(false);
  let chosen = $state("");
  let known = $state.raw<Model[]>();
  let found = $state.raw<Promise<Model[]>>();

  const held = $derived(
    Object.values(snapshot.downloads)
      .flat()
      .flatMap((each) =>
        each.DownloadCompleted ? untag(each.DownloadCompleted.shardMetadata)[1].modelCard.modelId : [],
      ),
  );
  const circumstances = $derived(`${snapshot.topology.nodes} ${Object.keys(snapshot.customModelCards)} ${held}`);
  $effect(() => {
    void circumstances;
    call<{ data: Model[] }>("GET", "/models").then(
      (answer) => (known = answer.data),
      () => (known ??= []),
    );
  });
  const words = $derived(query.toLowerCase().split(/\s+/));
  const shown = $derived(
    known?.filter(
      (model) =>
        words.every((word) => `${model.id} ${model.short_name ?? ""}`.toLowerCase().includes(word)) &&
        !(onlyFitting && model.fits === false),
    ),
  );
  const isKnown = (id: string) => known?.some((model) => model.id === id);

  function searchHub(event: SubmitEvent) {
    event.preventDefault();
    found = call("GET", `/models/search?query=${encodeURIComponent(query.trim())}`);
  }

  const add = (id: string) =>
    attempt(async () => (chosen = (await call<Model>("POST", "/models/add", { model_id: id })).id));
  const forget = () => attempt(() => call("DELETE", `/models/custom/${encodeURIComponent(chosen)}`));
</script>

{#snippet entry(model: Model)}
  <li>
    <button class="choice" aria-current={model.id === chosen} onclick={() => (chosen = model.id)}>
      <strong>{model.short_name ?? model.id}</strong>
      <span class="row small muted">
        {#if model.downloads !== undefined}{counted(model.downloads, "download")}{/if}
        {[model.storage_size_megabytes && bytes(model.storage_size_megabytes * 2 ** 20), model.quantization]
          .filter(Boolean)
          .join(" · ")}
        {#each model.capabilities?.filter( (each) => ["thinking", "code", "embedding"].includes(each) ) ?? [] as each}<span
            class="badge"
          >
            {each}
          </span>{/each}
        {#if held.includes(model.id)}<span class="badge good">on disk</span>{/if}
        {#if model.is_custom}<span class="badge">custom</span>{/if}
        {#if model.fits === false}<span class="badge warn">too large</span>{/if}
      </span>
    </button>
  </li>
{/snippet}

<div class="page">
  <h1>Models</h1>
  <div class="browser">
    <section class="card stack" aria-label="Catalogue">
      <form class="stack" role="search" onsubmit={searchHub}>
        <input
          type="search"
          aria-label="Search models"
          placeholder="Search, or type owner/repo"
          bind:value={query}
          oninput={() => (found = undefined)}
        />
        <div class="row spread">
          <label class="row small"><input type="checkbox" bind:checked={onlyFitting} /> Only what fits</label>
          <button>Search the Hub</button>
        </div>
      </form>
      {#if /^[\w.-]+\/\S+$/.test(query.trim()) && !isKnown(query.trim())}
        <button onclick={() => add(query.trim())}>Add as a custom model</button>
      {/if}
      <ul class="plain list">
        {#if found}
          {#await found}
            <li class="empty">Searching the Hub…</li>
          {:then models}
            {#each models as model}{@render entry(model)}{:else}<li class="empty">
                The Hub has nothing by that name.
              </li>{/each}
          {:catch error}
            <li class="notice bad">{explain(error)}</li>
          {/await}
        {:else if shown}
          {#each shown as model (model.id)}{@render entry(model)}{:else}<li class="empty">
              Nothing here matches. Try the Hub.
            </li>{/each}
        {:else}
          <li class="empty">Loading…</li>
        {/if}
      </ul>
    </section>
    <section class="stack" aria-label="Placements">
      {#if chosen}
        <div class="row spread">
          <h2>{chosen}</h2>
          {#if chosen in snapshot.customModelCards}
            <button class="quiet" onclick={forget}>Remove from my models</button>
          {:else if !isKnown(chosen)}
            <button class="quiet" onclick={() => add(chosen)}>Add to my models</button>
          {/if}
        </div>
        <Previews modelId={chosen} />
      {:else}
        <p class="card empty">Choose a model to see how this cluster could run it.</p>
      {/if}
      {#if cluster.instances.length}
        <h2>Loaded</h2>
        {#each cluster.instances as instance (instance.instanceId)}<InstanceCard {instance} state={snapshot} />{/each}
      {/if}
    </section>
  </div>
  <h2>Downloads</h2>
  <Downloads state={snapshot} />
</div>

<style>
  .browser {
    display: grid;
    grid-template-columns: 21rem 1fr;
    gap: 1rem;
    align-items: start;
  }
  .list {
    max-height: 28.5rem;
    overflow-y: auto;
    margin: 0 -1rem -1rem;
    padding: 0.5rem;
    border-top: 1px solid var(--line);
  }
  .list .row {
    gap: 0.1rem 0.35rem;
  }
  h2 {
    overflow-wrap: anywhere;
  }
  @media (max-width: 1000px) {
    .browser {
      grid-template-columns: 1fr;
    }
    .list {
      max-height: 14rem;
    }
  }
</style>
