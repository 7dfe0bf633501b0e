"""What a node observes of itself. Its owner publishes it, and nobody stores it."""

from msgspec import Struct

from covey.cluster.instances import InstanceId, NodeId, RunnerId
from covey.cluster.offers import Link
from covey.errors import Failure
from covey.hardware.devices import Cpu, Gpu, Identity, Memory, Vitals


class _Status(Struct, frozen=True, tag=True):
    """A runner's status. The subclasses are in life order."""


class RunnerIdle(_Status, frozen=True):
    """Its shard is being fetched."""


class RunnerConnecting(_Status, frozen=True): ...


class RunnerConnected(_Status, frozen=True): ...


class RunnerLoading(_Status, frozen=True):
    layers_loaded: int
    total_layers: int


class RunnerLoaded(_Status, frozen=True): ...


class RunnerWarmingUp(_Status, frozen=True): ...


class RunnerReady(_Status, frozen=True): ...


class RunnerRunning(_Status, frozen=True): ...


class RunnerShuttingDown(_Status, frozen=True): ...


class RunnerShutdown(_Status, frozen=True): ...


class RunnerFailed(_Status, frozen=True):
    failure: Failure
    diagnostics: tuple[str, ...] = ()  # the process's last log lines


RunnerStatus = (
    RunnerIdle
    | RunnerConnecting
    | RunnerConnected
    | RunnerLoading
    | RunnerLoaded
    | RunnerWarmingUp
    | RunnerReady
    | RunnerRunning
    | RunnerShuttingDown
    | RunnerShutdown
    | RunnerFailed
)


class Download(Struct, frozen=True):
    """A shard's way to the disk, in bytes of its source."""

    done: int = 0
    total: int = 0
    seconds: float = 0.0
    folder: str | None = None  # set once it is complete
    in_place: bool = False


class RunnerReport(Struct, frozen=True):
    status: RunnerStatus = RunnerIdle()
    download: Download = Download()
    peak_memory: int = 0
    port: int | None = None  # where runners of higher rank reach it


class NodeReport(Struct, frozen=True, kw_only=True):
    node_id: NodeId
    boot: str  # new on every start
    mesh_id: str
    mesh_host: str | None  # None when it listens on all its addresses
    mesh_port: int
    addresses: tuple[str, ...] = ()
    peers: tuple[str, ...] = ()  # that it was told to dial
    has_key: bool = True
    discovers: bool = False
    name: str
    identity: Identity
    memory: Memory
    vitals: Vitals = Vitals()
    is_worker: bool = True
    is_leaving: bool = False
    cpu: Cpu = Cpu()
    ram_budget: int  # for all runners together, running ones included
    ram_ceiling: int  # which the budget never passes
    gpus: tuple[Gpu, ...] = ()
    peer_hosts: dict[str, str] = {}  # by mesh id
    links: dict[NodeId, Link] = {}
    members: tuple[NodeId, ...] = ()  # the nodes that it sees
    runners: dict[RunnerId, RunnerReport] = {}
    prefetched: dict[RunnerId, bool] = {}  # whether a successor's shard could be fetched
    demand: dict[InstanceId, tuple[int, int]] = {}  # its API's open requests, and a count that rises with any use
    records_digest: bytes = b""


class Stranger(Struct, frozen=True):
    """A node that holds the cluster's key but speaks another protocol version."""

    name: str
    explanation: str
