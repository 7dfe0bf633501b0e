"""One node's snapshot of the cluster, and what can be read from it."""

from collections import defaultdict
from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from msgspec.structs import replace

from covey.cluster.instances import Allocation, Assignment, Instance, InstanceId, NodeId
from covey.cluster.offers import Offer
from covey.cluster.records import Records
from covey.cluster.reports import NodeReport, RunnerFailed, RunnerReady, RunnerReport, RunnerRunning, Stranger
from covey.errors import CoveyError, Failure, Fault
from covey.hardware.devices import Cpu


@dataclass(frozen=True)
class ClusterState:
    nodes: Mapping[NodeId, NodeReport] = field(default_factory=dict)  # those present, once they have reported
    records: Records = field(default_factory=dict)
    strangers: Mapping[str, Stranger] = field(default_factory=dict)

    @cached_property
    def instances(self) -> dict[InstanceId, Instance]:
        return {record.value.instance_id: record.value for record in self.records.values() if record.value}

    @property
    def coordinator(self) -> NodeId:
        return min(self.nodes)

    @property
    def is_settled(self) -> bool:
        """Every node has the same records, and sees the same nodes."""
        agreed = {(node.records_digest, node.members) for node in self.nodes.values()}
        return agreed == {(self.nodes[self.coordinator].records_digest, tuple(sorted(self.nodes)))}

    def instance(self, instance_id: InstanceId) -> Instance:
        if instance_id not in self.instances:
            raise CoveyError(f"There is no instance {instance_id}.", Fault.NOT_FOUND)
        return self.instances[instance_id]

    def host_of(self, node_id: NodeId, seen_from: NodeId) -> str | None:
        node, viewer = self.nodes.get(node_id), self.nodes.get(seen_from)
        if node is None or viewer is None or node is viewer:
            return None
        return node.mesh_host or viewer.peer_hosts.get(node.mesh_id)

    def runner(self, assignment: Assignment) -> RunnerReport:
        node = self.nodes.get(assignment.node_id)
        return (node and node.runners.get(assignment.runner_id)) or RunnerReport()

    def failure(self, instance: Instance) -> Failure | None:
        """Why an instance cannot work, if it cannot."""
        for assignment in instance.assignments:
            node = self.nodes.get(assignment.node_id)
            if node is None or node.boot != assignment.boot:
                return Failure(Fault.UNAVAILABLE, f"Node {assignment.node_name}, which held part of the model, left.")
        statuses = (self.runner(assignment).status for assignment in instance.assignments)
        return next((status.failure for status in statuses if isinstance(status, RunnerFailed)), None)

    def is_ready(self, instance: Instance) -> bool:
        return all(isinstance(self.runner(each).status, RunnerReady | RunnerRunning) for each in instance.assignments)

    def offers(self, ignoring: Container[InstanceId] = ()) -> dict[NodeId, Offer]:
        """Counts what instances were given, not what they use so far, so one that is still loading keeps its room."""
        given = defaultdict[NodeId, list[Allocation]](list)
        for instance in self.working_instances():
            for each in instance.assignments if instance.instance_id not in ignoring else ():
                given[each.node_id].append(each.allocation)
        offers = {}
        for node_id, node in sorted(self.nodes.items()):
            taken = {gpu.name: sum(each.gpu_bytes.get(gpu.name, 0) for each in given[node_id]) for gpu in node.gpus}
            gpus = tuple(replace(gpu, available=max(0, gpu.available - taken[gpu.name])) for gpu in node.gpus)
            ram = max(0, node.ram_budget - sum(each.ram_bytes for each in given[node_id]))
            if node.is_worker:
                offers[node_id] = Offer(ram, gpus, self._steadied(node), node.links)
        return offers

    def _steadied(self, node: NodeReport) -> Cpu:
        """Noise only ever slows a measurement down. So like processors take the best figures of any that is near."""

        def is_near(other: NodeReport) -> bool:
            limit = 2.2 if other.cpu.machine == node.cpu.machine else 1.3
            is_alike = (other.identity.chip, other.cpu.threads) == (node.identity.chip, node.cpu.threads)
            return is_alike and other.cpu.speed.weights_per_second < limit * node.cpu.speed.weights_per_second

        speeds = [other.cpu.speed for other in self.nodes.values() if is_near(other)]
        return replace(node.cpu, speed=max(speeds, key=lambda speed: speed.weights_per_second))

    def working_instances(self) -> list[Instance]:
        """Those that are loaded or on their way, the loaded ones first."""
        working = (instance for instance in self.instances.values() if self.failure(instance) is None)
        return sorted(working, key=lambda instance: (not self.is_ready(instance), instance.instance_id))
