"""Chooses nodes, cuts and a context length for a model, by free memory."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from covey.cluster.footprint import Budget, Footprint
from covey.cluster.instances import Allocation, NodeId
from covey.cluster.state import ClusterState
from covey.errors import CoveyError, Fault
from covey.models.capacity import Capacity, KvType
from covey.models.card import ModelCard
from covey.models.slicing import Shard
from covey.units import format_size

Sharding = Literal["pipeline", "tensor"]
# Another node is used before the context falls below the first. The model is refused before it falls below the last.
CONTEXT_FLOORS = (4096, 512)
_CONTEXT_STEP = 256
# Where a model already overflows the GPUs, a longer context may push this much more of it off them.
_SPILL_GROWTH = 1.25


class Wish(Struct, frozen=True, kw_only=True):
    sharding: Sharding = "pipeline"
    min_nodes: int = 1
    max_nodes: int | None = None
    context: int | None = None  # exactly this; by default the model's own, reduced to what fits
    context_limit: int | None = None  # takes the place of the model's own, if that is longer
    sequences: int = 8
    kv_type: KvType = "f16"


class PlannedShard(NamedTuple):
    node_id: NodeId
    shard: Shard
    allocation: Allocation


class Plan(NamedTuple):
    capacity: Capacity
    shards: tuple[PlannedShard, ...]


class _Cuts(NamedTuple):
    """Compared in field order, so the smallest is the best."""

    missing: int
    off_gpu: int
    fullest: float
    shards: tuple[tuple[int, int], ...]


def free_budgets(state: ClusterState) -> dict[NodeId, Budget]:
    """Counts what instances were given, not what they use so far, so one that is still loading keeps its room."""
    assignments = [each for instance in state.working_instances() for each in instance.assignments]
    budgets = {}
    for node in state.nodes.values():
        given = [each.allocation for each in assignments if each.node_id == node.node_id]
        gpus = tuple(
            replace(gpu, available=max(0, gpu.available - sum(each.gpu_bytes.get(gpu.name, 0) for each in given)))
            for gpu in node.gpus
        )
        if node.is_worker:
            budgets[node.node_id] = Budget(max(0, node.ram_budget - sum(each.ram_bytes for each in given)), gpus)
    return budgets


def _best_cuts(card: ModelCard, capacity: Capacity, budgets: Sequence[Budget]) -> _Cuts | None:
    """The best legal cuts for these nodes in this order, if there are any."""
    footprint, layers = Footprint(card, capacity), len(card.layers)
    any_gpu = any(budget.gpus for budget in budgets)
    best = {0: _Cuts(0, 0, 0.0, ())}  # by the number of layers placed so far
    for rank, budget in enumerate(budgets):
        later, gpu_room = len(budgets) - rank - 1, footprint.gpu_room(budget)
        reached: dict[int, _Cuts] = {}
        for start, before in best.items():
            for end in range(start + 1, layers - later + 1) if later else (layers,):
                if not card.allows_stage(start, end):
                    continue
                shard = Shard(start, end, layers)
                movable, ram = footprint.movable(shard), footprint.ram_needed(shard, budget)
                cuts = _Cuts(
                    before.missing + max(0, ram - budget.ram),
                    before.off_gpu + (max(0, movable - gpu_room) if any_gpu else 0),
                    max(before.fullest, movable / max(1, gpu_room or budget.ram)),
                    (*before.shards, (start, end)),
                )
                reached[end] = min(cuts, reached.get(end, cuts))
        best = reached
    return best.get(layers)


def _node_choices(budgets: Mapping[NodeId, Budget], count: int) -> list[list[NodeId]]:
    """The nodes with the most GPU memory, then those with the most memory in all. The largest comes last, to lead."""

    def on_gpus(node: NodeId) -> tuple[int, int, str]:
        return sum(gpu.available for gpu in budgets[node].gpus), budgets[node].ram, node

    def in_all(node: NodeId) -> tuple[int, str]:
        return budgets[node].ram + sum(gpu.available for gpu in budgets[node].gpus if not gpu.shares_ram), node

    fastest, largest = sorted(budgets, key=on_gpus)[-count:], sorted(budgets, key=in_all)[-count:]
    return [fastest] if fastest == largest else [fastest, largest]


def _grow_context(
    card: ModelCard, capacity: Capacity, budgets: Sequence[Budget], cuts: _Cuts
) -> tuple[Capacity, _Cuts]:
    off_gpu_limit = cuts.off_gpu * _SPILL_GROWTH
    trial, too_long = card.context_length, card.context_length + 1
    while capacity.context < trial < too_long:
        longer = replace(capacity, context=trial)
        found = _best_cuts(card, longer, budgets)
        if found and not found.missing and found.off_gpu <= off_gpu_limit:
            capacity, cuts = longer, found
        else:
            too_long = trial
        trial = (capacity.context + too_long) // 2 // _CONTEXT_STEP * _CONTEXT_STEP
    return capacity, cuts


def _node_counts(card: ModelCard, available: int, wish: Wish) -> range:
    if wish.sharding == "tensor":
        raise CoveyError("Tensor splitting is not available. Use pipeline sharding.")
    if wish.min_nodes > available:
        raise CoveyError(f"{wish.min_nodes} node(s) were asked for, and {available} can hold a model.")
    if card.unsplittable and wish.min_nodes > 1:
        raise CoveyError(f"{card.model_id} runs on one node only: {card.unsplittable}.")
    if wish.context and wish.context > card.context_length:
        raise CoveyError(f"{card.model_id} takes a context of at most {card.context_length} tokens.")
    most = 1 if card.unsplittable else min(available, wish.max_nodes or available, len(card.layers))
    return range(wish.min_nodes, most + 1)


def plan(card: ModelCard, budgets: Mapping[NodeId, Budget], wish: Wish) -> Plan:
    """A plan on the fewest nodes that fit, or a `CoveyError` with the reason."""
    counts = _node_counts(card, len(budgets), wish)
    if wish.context_limit:
        card = replace(card, context_length=min(card.context_length, wish.context_limit))
    contexts = [wish.context] if wish.context else sorted({min(card.context_length, low) for low in CONTEXT_FLOORS})
    shortfalls = []
    for context in reversed(contexts):
        capacity = Capacity(context, wish.sequences, wish.kv_type)
        for nodes in (choice for count in counts for choice in _node_choices(budgets, count)):
            chosen = [budgets[node] for node in nodes]
            if (cuts := _best_cuts(card, capacity, chosen)) is None:
                continue
            if cuts.missing:
                shortfalls.append((cuts.missing, len(nodes)))
                continue
            if wish.context is None:
                capacity, cuts = _grow_context(card, capacity, chosen, cuts)
            footprint = Footprint(card, capacity)
            shards = [Shard(start, end, len(card.layers)) for start, end in cuts.shards]
            allocations = map(footprint.allocate, shards, chosen)
            return Plan(capacity, tuple(map(PlannedShard, nodes, shards, allocations)))

    if not shortfalls:
        raise CoveyError(
            f"The {len(card.layers)} layers of {card.model_id} cannot be cut into {wish.min_nodes} stages."
        )
    missing, count = min(shortfalls)
    remedy = (
        "add a node" if card.unsplittable is None else f"use a larger node (it cannot be split: {card.unsplittable})"
    )
    raise CoveyError(
        f"{card.model_id} does not fit: {format_size(missing)} more memory is needed, on {count} node(s) and with a "
        f"context of {contexts[0]} tokens. Unload a model, choose a smaller quantisation, or {remedy}.",
        Fault.DOES_NOT_FIT,
    )
