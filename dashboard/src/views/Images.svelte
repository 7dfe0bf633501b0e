<script lang="ts">
  import { studio } from "../images/studio.svelte";
  import { attempt } from "../lib/api.svelte";
  import { readPicture } from "../lib/pictures";
  import Meter from "../parts/Meter.svelte";
  import ModelPicker from "../parts/ModelPicker.svelte";
  import PictureButton from "../parts/PictureButton.svelte";
  import Thumbnails from "../parts/Thumbnails.svelte";

  let { wanted }: { wanted: string | null } = $props();
  const SIZES = ["auto", "512x512", "768x768", "1024x768", "768x1024", "1024x1024", "1024x1536", "1536x1024"];

  $effect.pre(() => {
    if (wanted) studio.model = wanted;
  });

  function submit(event: SubmitEvent) {
    event.preventDefault();
    if (!studio.isWorking) studio.make();
  }
</script>

<div class="page stack">
  <div class="row spread">
    <h1>Images</h1>
    <ModelPicker bind:value={studio.model} capability="image_edit" />
  </div>
  <form class="card stack" onsubmit={submit}>
    <textarea
      aria-label="Prompt"
      placeholder={studio.source ? "Describe the change" : "Describe an image"}
      rows="2"
      required
      bind:value={studio.prompt}></textarea>
    <div class="fields">
      <label>Size<input list="sizes" required bind:value={studio.size} /></label>
      <datalist id="sizes">
        {#each SIZES as size}<option value={size}></option>{/each}
      </datalist>
      <label>
        Quality<select bind:value={studio.quality}>
          {#each ["low", "medium", "high"] as each}<option>{each}</option>{/each}
        </select>
      </label>
      <label>Seed<input type="number" min="0" placeholder="random" bind:value={studio.advanced.seed} /></label>
      <label>
        Guidance<input
          type="number"
          min="1"
          max="20"
          step="any"
          placeholder="the model's"
          bind:value={studio.advanced.guidance}
        />
      </label>
      <label>Leave out<input bind:value={studio.advanced.negative_prompt} /></label>
      {#if studio.source}
        <label>Fidelity<select bind:value={studio.fidelity}><option>low</option><option>high</option></select></label>
      {/if}
    </div>
    <Thumbnails urls={studio.source ? [studio.source] : []} onremove={() => (studio.source = null)} />
    <div class="row spread">
      <PictureButton
        label="Start from a picture"
        onchoose={([file]) => attempt(async () => (studio.source = await readPicture(file)))}
      />
      {#if studio.isWorking}
        <button type="button" onclick={() => studio.stop()}>Stop</button>
      {:else}
        <button class="primary" disabled={!studio.model}>{studio.source ? "Apply edit" : "Generate"}</button>
      {/if}
    </div>
  </form>
  {#if studio.error}<p class="notice bad" role="alert">{studio.error}</p>{/if}
  <div class="grid">
    {#if studio.isWorking}
      <figure class="card stack">
        {#if studio.preview}<img src={studio.preview} alt="The work so far" />{/if}
        <Meter
          label={studio.progress === null ? "Waiting for the model" : "Painting"}
          note={studio.progress ? `${Math.round(100 * studio.progress)}%` : ""}
          fraction={studio.progress ?? 0}
        />
      </figure>
    {/if}
    {#each studio.made as { prompt, url, seed }}
      <figure class="card stack">
        <img src={url} alt={prompt} />
        <div class="row spread">
          <span class="small muted">Seed {seed}</span>
          <span class="row">
            <button class="quiet" onclick={() => (studio.source = url)}>Edit this</button>
            <a class="button quiet" href={url} download="covey-{seed}.png">Save</a>
          </span>
        </div>
        <figcaption class="small">{prompt}</figcaption>
      </figure>
    {/each}
  </div>
  {#if !studio.made.length && !studio.isWorking}
    <p class="empty">
      {studio.model
        ? "Images show here until you close the page."
        : "Launch an image model, such as flux.1-schnell, to start."}
    </p>
  {/if}
</div>

<style>
  .fields {
    display: grid;
    grid-template-columns: repeat(auto-fill, minmax(130px, 1fr));
    gap: 10px;
  }

  label {
    display: grid;
    gap: 2px;
    font-size: 0.85rem;
  }

  label > * {
    min-width: 0;
  }

  figure {
    margin: 0;
    overflow-wrap: anywhere;
  }

  img {
    width: 100%;
    border-radius: 8px;
  }
</style>
