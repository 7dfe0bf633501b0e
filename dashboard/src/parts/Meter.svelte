<script lang="ts">
  let {
    label,
    note,
    fraction,
    colour = "var(--accent)",
  }: { label: string; note: string; fraction: number; colour?: string } = $props();
</script>

<div class="small">
  <div class="row spread"><span class="muted">{label}</span><span>{note}</span></div>
  <div class="track"><div style:width="{100 * Math.min(1, fraction || 0)}%" style:background={colour}></div></div>
</div>

<style>
  .row {
    gap: 0 0.5rem;
    overflow-wrap: anywhere;
  }
  .track {
    height: 6px;
    margin-top: 0.2rem;
    border-radius: 3px;
    background: var(--sunken);
    overflow: hidden;
  }
  .track div {
    height: 100%;
    transition: width 0.3s;
  }
</style>
