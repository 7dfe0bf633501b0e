from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from covey.cluster.instances import Wish
from covey.cluster.offers import Offer
from covey.cluster.placement import plan
from covey.errors import CoveyError, Fault
from covey.hardware.devices import Gpu
from covey.units import GIB, MIB
from tests.support.cards import paper_card


def nodes(*gibibytes):
    return {f"n{index}": Offer(int(size * GIB)) for index, size in enumerate(gibibytes)}


def depths(planned):
    return {each.node_id: each.shard.end - each.shard.start for each in planned.shards}


def test_the_fewest_nodes_that_fit_and_the_models_own_context():
    planned = plan(paper_card(), nodes(2, 16, 4), Wish())
    assert (depths(planned), planned.capacity.context) == ({"n1": 32}, 32768)
    assert len(plan(paper_card(), nodes(2, 16, 4), Wish(min_nodes=2)).shards) == 2


def test_shares_follow_memory():
    assert depths(plan(paper_card(60), nodes(12, 8, 4), Wish(min_nodes=3))) == {"n0": 30, "n1": 20, "n2": 10}


def test_the_context_shrinks_to_what_fits_unless_it_was_set():
    planned = plan(paper_card(), nodes(4), Wish())
    assert 4096 <= planned.capacity.context < 32768
    assert plan(paper_card(), nodes(4), Wish(kv_type="q8_0")).capacity.context > 1.5 * planned.capacity.context
    assert plan(paper_card(), nodes(64), Wish(context_limit=5000)).capacity.context == 5000
    with pytest.raises(CoveyError, match="does not fit"):
        plan(paper_card(), nodes(4), Wish(context=planned.capacity.context + 256))


def test_the_stated_shortfall_is_what_is_missing():
    with pytest.raises(CoveyError, match=r"(\S+) GB more") as refusal:
        plan(paper_card(), nodes(1), Wish())
    missing = float(str(refusal.value).partition(" GB more")[0].split()[-1]) * 1e9 / GIB
    assert plan(paper_card(), nodes(1 + missing + 0.06), Wish())
    with pytest.raises(CoveyError):
        plan(paper_card(), nodes(1 + missing - 0.06), Wish())


def test_experts_stay_in_ram_beside_a_small_gpu():
    card = paper_card(32, 1000 * MIB, expert_bytes=950 * MIB, context_length=4096)
    (shard,) = plan(card, {"n": Offer(64 * GIB, (Gpu("CUDA0", "", 8 * GIB),))}, Wish()).shards
    assert shard.allocation.offload.gpu_layers == (("CUDA0", 33),)
    assert 24 < shard.allocation.offload.expert_layers_in_ram < 32
    assert 7 * GIB < shard.allocation.gpu_bytes["CUDA0"] <= 8 * GIB


gpus = st.lists(st.tuples(st.integers(0, 6 * GIB), st.booleans()), max_size=2).map(
    lambda found: tuple(Gpu(f"G{index}", "", size, found[0][1]) for index, (size, _) in enumerate(found))
)


@settings(deadline=None, derandomize=True, max_examples=300)
@given(st.lists(st.builds(Offer, st.integers(0, 6 * GIB), gpus), min_size=1, max_size=4), st.integers(0, 90))
def test_a_plan_covers_every_layer_within_every_budget(budgets, expert_mebibytes):
    budgets = {f"n{index}": budget for index, budget in enumerate(budgets)}
    card = paper_card(24, expert_bytes=expert_mebibytes * MIB, min_stage_layers=2, misread_depths=(12,))
    try:
        shards = plan(card, budgets, Wish()).shards
    except CoveyError as error:
        assert error.fault == Fault.DOES_NOT_FIT
        return
    assert (shards[0].shard.start, shards[-1].shard.end) == (0, 24)
    assert all(before.shard.end == after.shard.start for before, after in pairwise(shards))
    for node_id, shard, allocation in shards:
        assert card.allows_stage(shard.start, shard.end)
        assert allocation.ram_bytes <= budgets[node_id].ram
        assert all(allocation.gpu_bytes.get(gpu.name, 0) <= gpu.available for gpu in budgets[node_id].gpus)
