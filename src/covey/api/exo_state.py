"""The `/state` document."""

from covey.api.exo_shapes import Json, instance_shape, runner_shape, shard_shape, size
from covey.cluster.instances import Instance
from covey.cluster.reports import NodeReport, RunnerFailed, RunnerStatus
from covey.cluster.state import ClusterState
from covey.hardware.devices import Speed

# Sections of exo's that covey has nothing for. Its clients expect the keys.
_EMPTY = (
    "nodeNetwork",
    "nodeThunderbolt",
    "nodeThunderboltBridge",
    "nodeRdmaCtl",
    "lastSeen",
    "tasks",
    "instanceLinks",
    "customModelCards",
    "prefillServerPorts",
)


def _download(state: ClusterState, instance: Instance, rank: int) -> Json:
    assignment = instance.assignments[rank]
    runner = state.runner(assignment)
    done, total, seconds = runner.download.done, runner.download.total, runner.download.seconds
    common = {
        "nodeId": assignment.node_id,
        "instanceId": instance.instance_id,
        "shardMetadata": shard_shape(instance, rank),
        "modelDirectory": runner.download.folder or "",
    }
    if runner.download.folder is not None:
        return {"DownloadCompleted": {**common, "total": size(total), "readOnly": runner.download.in_place}}
    if isinstance(runner.status, RunnerFailed):
        return {"DownloadFailed": {**common, "errorMessage": runner.status.failure.message}}
    if not done:
        return {"DownloadPending": {**common, "downloaded": size(0), "total": size(total)}}
    progress = {
        "total": size(total),
        "downloaded": size(done),
        "downloadedThisSession": size(done),
        "completedFiles": 0,
        "totalFiles": 1,
        "speed": done / seconds,
        "etaMs": round(1000 * seconds * (total - done) / done),
        "files": {},
    }
    return {"DownloadOngoing": {**common, "downloadProgress": progress}}


def _connections(state: ClusterState, source: NodeReport) -> Json:
    edges: Json = {}
    for sink in state.nodes.values():
        if sink.mesh_id in source.peer_hosts and (host := state.host_of(sink.node_id, seen_from=source.node_id)):
            kind = "ip6" if ":" in host else "ip4"
            address = f"/{kind}/{host}/tcp/{sink.mesh_port}"
            multiaddr = {"address": address, "address_type": kind, "ip_address": host, "port": sink.mesh_port}
            link = source.links.get(sink.node_id)
            measured = {"delaySeconds": link and link.delay, "bytesPerSecond": link and link.bandwidth}
            edges[sink.node_id] = [{"sinkMultiaddr": multiaddr, **measured}]
    return edges


def _identity(node: NodeReport) -> Json:
    return {
        "modelId": "Unknown",
        "chipId": node.identity.chip,
        "friendlyName": node.name,
        "osVersion": node.identity.system,
        "osBuildVersion": "Unknown",
    }


def _memory(node: NodeReport) -> Json:
    return {
        "ramTotal": size(node.memory.total),
        "ramAvailable": size(min(node.memory.available, node.ram_budget)),
        "swapTotal": size(node.memory.swap_total),
        "swapAvailable": size(node.memory.swap_available),
    }


def _offer(node: NodeReport) -> Json:
    gpus = [
        {"name": gpu.name, "description": gpu.description, "available": size(gpu.available), **_speed(gpu.speed)}
        for gpu in node.gpus
    ]
    return {
        "isWorker": node.is_worker,
        "threads": node.cpu.threads,
        "ramBudget": size(node.ram_budget),
        "gpus": gpus,
        **_speed(node.cpu.speed),
        "energyJoules": node.vitals.joules,
        "isLeaving": node.is_leaving,
        "hasKey": node.has_key,
        "discovers": node.discovers,
        "peers": node.peers,
        "meshId": node.mesh_id,
        "meshPort": node.mesh_port,
    }


def _system(node: NodeReport) -> Json:
    """exo's clients accept a missing value, but not null."""
    return {"pcpuUsage": node.vitals.load} | ({} if node.vitals.watts is None else {"sysPower": node.vitals.watts})


def _speed(speed: Speed) -> Json:
    return {"bytesPerSecond": speed.bandwidth, "weightsPerSecond": speed.weights_per_second}


def _backends(node: NodeReport) -> list[str]:
    kinds = {"MTL": "MlxMetal", "CUDA": "MlxCuda"}
    return ["MlxCpu", *(name for prefix, name in kinds.items() if any(g.name.startswith(prefix) for g in node.gpus))]


def _statuses(state: ClusterState) -> dict[str, RunnerStatus]:
    """A runner whose node has left reports nothing, so it shows its instance's failure."""
    statuses: dict[str, RunnerStatus] = {}
    for instance in state.instances.values():
        failure = state.failure(instance)
        for each in instance.assignments:
            statuses[each.runner_id] = RunnerFailed(failure) if failure else state.runner(each).status
    return statuses | {
        key: runner.status
        for node in state.nodes.values()
        for key, runner in node.runners.items()
        if key not in statuses or isinstance(runner.status, RunnerFailed)
    }


def state_shape(state: ClusterState, last_event: int) -> Json:
    nodes = state.nodes
    downloads: dict[str, list[Json]] = {node_id: [] for node_id in nodes}
    for instance in state.instances.values():
        for rank, assignment in enumerate(instance.assignments):
            downloads.get(assignment.node_id, []).append(_download(state, instance, rank))
    return {
        "instances": {key: instance_shape(instance, state) for key, instance in state.instances.items()},
        "runners": {key: runner_shape(status) for key, status in _statuses(state).items()},
        "downloads": downloads,
        "topology": {
            "nodes": sorted(nodes),
            "connections": {key: _connections(state, node) for key, node in nodes.items()},
        },
        "nodeIdentities": {key: _identity(node) for key, node in nodes.items()},
        "nodeMemory": {key: _memory(node) for key, node in nodes.items()},
        "nodeDisk": {
            key: {"total": size(node.vitals.disk_total), "available": size(node.vitals.disk_free)}
            for key, node in nodes.items()
        },
        "nodeSystem": {key: _system(node) for key, node in nodes.items()},
        "nodeBackends": {key: _backends(node) for key, node in nodes.items()},
        "nodeOffers": {key: _offer(node) for key, node in nodes.items()},
        "refusedNodes": [{"name": each.name, "reason": each.explanation} for each in state.strangers.values()],
        **{section: {} for section in _EMPTY},
        "thunderboltBridgeCycles": [],
        "lastEventAppliedIdx": last_event,
        "coordinator": state.coordinator,
    }
