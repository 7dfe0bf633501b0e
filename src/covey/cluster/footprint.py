"""How much memory a shard needs, and how it is spread over a node's GPUs and RAM."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from covey.cluster.instances import Allocation
from covey.hardware.devices import Gpu, Offload
from covey.models.capacity import Capacity
from covey.models.card import Layer, ModelCard
from covey.models.slicing import Shard
from covey.units import MIB, round_up

PROCESS_BYTES = 96 * MIB  # the interpreter, the libraries and llama.cpp's graphs
TOKENIZER_BYTES_PER_TOKEN = 1024
GPU_RUNTIME_BYTES = 512 * MIB  # on each discrete GPU, and as much again in RAM
_KV_VALUE_BYTES = {"f16": 2.0, "q8_0": 34 / 32}
_KV_CELL_BYTES = 256  # llama.cpp's bookkeeping


class Budget(NamedTuple):
    """The memory that a node has left."""

    ram: int
    gpus: tuple[Gpu, ...] = ()


class Footprint:
    def __init__(self, card: ModelCard, capacity: Capacity) -> None:
        self._card, self._capacity = card, capacity
        self._cells = round_up(max(capacity.context, capacity.batch_rows), 256)
        self._layers = [self._layer_bytes(layer) for layer in card.layers]
        self._sums = [0, *accumulate(self._layers)]
        self._largest_unit = max(*self._layers, card.output_bytes)
        # Activations, the attention masks, and the logits before and after they are copied out.
        row_bytes = 4 * card.activation_values + 4 * self._cells * (2 if card.window else 1)
        self._compute = capacity.batch_rows * row_bytes + 8 * capacity.outputs * card.vocabulary

    def _layer_bytes(self, layer: Layer) -> int:
        capacity, cells = self._capacity, self._cells
        if layer.kind == "window":
            cells = min(cells, round_up(self._card.window * capacity.sequences + capacity.batch_rows, 256))
        cache = int(cells * layer.kv_values * _KV_VALUE_BYTES[capacity.kv_type])
        return layer.weight_bytes + cache + layer.state_bytes * capacity.sequences

    def movable(self, shard: Shard) -> int:
        """Weights and caches: what a GPU may hold."""
        return self._sums[shard.end] - self._sums[shard.start] + (self._card.output_bytes if shard.is_lead else 0)

    def _fixed_ram(self, shard: Shard, budget: Budget) -> int:
        card = self._card
        # Loading passes each tensor through a buffer, which is gone before the compute buffers exist.
        total = PROCESS_BYTES + _KV_CELL_BYTES * self._cells + max(self._compute, card.largest_tensor_bytes)
        total += 16 * self._capacity.batch_rows * card.width  # hidden states on their way in and out
        if shard.is_lead:
            total += TOKENIZER_BYTES_PER_TOKEN * card.vocabulary
            total += card.embedding_bytes if shard.is_first else card.placeholder_bytes
        return total + (GPU_RUNTIME_BYTES if any(not gpu.shares_ram for gpu in budget.gpus) else 0)

    def _gpu_overhead(self, gpu: Gpu) -> int:
        return self._compute + (0 if gpu.shares_ram else GPU_RUNTIME_BYTES)

    def gpu_room(self, budget: Budget) -> int:
        """Movable bytes that the GPUs are sure to take."""
        rooms = [gpu.available - self._gpu_overhead(gpu) for gpu in budget.gpus]
        # Layers are not divided, so each step from one GPU to the next may leave a gap.
        return max(0, sum(max(0, room) for room in rooms) - self._largest_unit * max(0, len(rooms) - 1))

    def ram_needed(self, shard: Shard, budget: Budget) -> int:
        """An upper bound on `allocate(...).ram_bytes` that is quick enough to search with."""
        fixed, movable = self._fixed_ram(shard, budget), self.movable(shard)
        if any(gpu.shares_ram for gpu in budget.gpus):
            return fixed + movable + self._compute
        room = self.gpu_room(budget)
        return fixed + (0 if movable <= room else min(movable, movable - room + self._largest_unit))

    def allocate(self, shard: Shard, budget: Budget) -> Allocation:
        """Fills the GPUs. Experts leave first: a token uses few of them, and all of every other weight."""
        layers = range(shard.start, shard.end)
        experts = [self._card.layers[layer].expert_bytes for layer in layers]
        units = [*(self._layers[layer] for layer in layers), self._card.output_bytes if shard.is_lead else 0]
        in_ram = 0
        taken = self._fill(units, budget.gpus)
        while budget.gpus and sum(map(len, taken)) < len(units) and any(experts[in_ram:]):
            units[in_ram] -= experts[in_ram]
            in_ram += 1
            taken = self._fill(units, budget.gpus)

        used = [(gpu, sizes) for gpu, sizes in zip(budget.gpus, taken, strict=True) if any(sizes)]
        gpu_bytes = {gpu.name: sum(sizes) + self._gpu_overhead(gpu) for gpu, sizes in used}
        ram = self._fixed_ram(shard, budget) + self.movable(shard) - sum(sum(sizes) for _, sizes in used)
        ram += sum(gpu_bytes[gpu.name] for gpu, _ in used if gpu.shares_ram)
        # A GPU that got only the empty output layer is left out, and the one before it takes that.
        counts = [len(sizes) for _, sizes in used]
        if counts:
            counts[-1] += sum(map(len, taken)) - sum(counts)
        return Allocation(ram, gpu_bytes, Offload(tuple(zip(gpu_bytes, counts, strict=True)), in_ram if used else 0))

    def _fill(self, units: Sequence[int], gpus: Sequence[Gpu]) -> list[list[int]]:
        """The units that each GPU takes. llama.cpp offloads trailing layers, so both lists are used from the end."""
        waiting, taken = list(units), []
        for gpu in reversed(gpus):
            room, sizes = gpu.available - self._gpu_overhead(gpu), []
            while waiting and waiting[-1] <= room:
                room -= waiting[-1]
                sizes.append(waiting.pop())
            taken.append(sizes)
        return taken[::-1]
