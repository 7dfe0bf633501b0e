"""An instance: one loaded copy of a model, and where its shards are."""

from typing import NewType

from msgspec import Struct

from covey.hardware.devices import Offload
from covey.models.capacity import Capacity
from covey.models.card import ModelCard
from covey.models.slicing import Shard

NodeId = NewType("NodeId", str)
InstanceId = NewType("InstanceId", str)
RunnerId = NewType("RunnerId", str)


class Allocation(Struct, frozen=True):
    """The memory that a shard is given on its node."""

    ram_bytes: int  # with that of GPUs that share RAM
    gpu_bytes: dict[str, int] = {}
    offload: Offload = Offload()


class Assignment(Struct, frozen=True):
    runner_id: RunnerId
    node_id: NodeId
    node_name: str
    boot: str  # the run of the node that was given the shard
    shard: Shard
    allocation: Allocation


class Instance(Struct, frozen=True):
    instance_id: InstanceId
    card: ModelCard
    capacity: Capacity
    assignments: tuple[Assignment, ...]  # by rank

    @property
    def lead(self) -> Assignment:
        return self.assignments[-1]
