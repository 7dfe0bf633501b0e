"""What the planner knows of the nodes and of the links between them."""

from collections.abc import Mapping
from typing import NamedTuple

from msgspec import Struct

from covey.cluster.instances import NodeId
from covey.hardware.devices import Cpu, Gpu


class Link(Struct, frozen=True):
    """The best way from one node to another. The defaults stand for a link that is not measured yet."""

    delay: float = 0.001  # one way, in seconds
    bandwidth: float = 100e6  # bytes a second
    host: str | None = None


class Offer(NamedTuple):
    """The memory that a node has left, and its speed."""

    ram: int
    gpus: tuple[Gpu, ...] = ()
    cpu: Cpu = Cpu()
    links: Mapping[NodeId, Link] = {}

    @property
    def backend(self) -> str:
        return self.gpus[0].name.rstrip("0123456789") if self.gpus else "CPU"

    @property
    def memory(self) -> int:
        return self.ram + sum(gpu.available for gpu in self.gpus if not gpu.shares_ram)

    def link_to(self, other: NodeId) -> Link:
        return self.links.get(other, _UNMEASURED)


_UNMEASURED = Link()
Offers = Mapping[NodeId, Offer]
