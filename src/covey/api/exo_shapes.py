"""Instances, cards and models in the shapes that exo's clients read. Keys that exo lacks are covey's own."""

from typing import Any

from covey.cluster.instances import Instance
from covey.cluster.reports import RunnerFailed, RunnerLoading, RunnerReady, RunnerStatus
from covey.cluster.state import ClusterState
from covey.models.card import ModelCard
from covey.models.ids import parse_model_id
from covey.units import MIB

Json = dict[str, Any]


def size(count: int) -> Json:
    return {"inBytes": count}


def _short_name(card: ModelCard) -> str:
    return card.model_id.partition("/")[2]


def card_shape(card: ModelCard) -> Json:
    advice = {"".join(word.title() for word in key.split("_")): value for key, value in card.sampling.items()}
    return {
        "modelId": card.model_id,
        "storageSize": size(card.stored_bytes),
        "nLayers": len(card.layers),
        "hiddenSize": card.width,
        "supportsTensor": card.tensor_split.refusal is None,
        "numKeyValueHeads": card.kv_heads or None,
        "tasks": ["TextGeneration"],
        "components": None,
        "family": card.architecture,
        "quantization": card.quantization,
        "baseModel": _short_name(card),
        "capabilities": ["text"],
        "backends": ["MlxMetal", "MlxCpu", "MlxCuda"],
        "reasoningDialect": "none",
        "contextLength": card.context_length,
        "usesCfg": False,
        "trustRemoteCode": False,
        "isCustom": False,
        "vision": None,
        "samplingDefaults": {key[0].lower() + key[1:]: value for key, value in advice.items()},
    }


def model_shape(card: ModelCard) -> Json:
    return {
        "id": card.model_id,
        "object": "model",
        "created": 0,
        "owned_by": "covey",
        "hugging_face_id": parse_model_id(card.model_id).name,
        "name": _short_name(card),
        "description": "",
        "context_length": card.context_length,
        "tags": [],
        "storage_size_megabytes": card.stored_bytes // MIB,
        "supports_tensor": card.tensor_split.refusal is None,
        "tasks": ["TextGeneration"],
        "is_custom": False,
        "family": card.architecture,
        "quantization": card.quantization,
        "base_model": _short_name(card),
        "capabilities": ["text"],
        "reasoning_dialect": "none",
    }


def shard_shape(instance: Instance, rank: int) -> Json:
    shard = instance.assignments[rank].shard
    return {
        "TensorShardMetadata" if shard.shares else "PipelineShardMetadata": {
            "modelCard": card_shape(instance.card),
            "deviceRank": rank,
            "worldSize": len(instance.assignments),
            "immediateException": False,
            "shouldTimeout": None,
            "startLayer": shard.start,
            "endLayer": shard.end,
            "nLayers": shard.layers,
            **({"share": shard.shares[rank]} if shard.shares else {}),
        }
    }


def instance_shape(instance: Instance, state: ClusterState) -> Json:
    assignments = instance.assignments
    ports = [state.runner(each).port or 0 for each in assignments]
    hosts = {
        viewer.node_id: [
            {"ip": state.host_of(other.node_id, seen_from=viewer.node_id) or "0.0.0.0", "port": port}
            for other, port in zip(assignments, ports, strict=True)
        ]
        for viewer in assignments
    }
    return {
        "MlxRingInstance": {
            "instanceId": instance.instance_id,
            "shardAssignments": {
                "modelId": instance.card.model_id,
                "runnerToShard": {each.runner_id: shard_shape(instance, rank) for rank, each in enumerate(assignments)},
                "nodeToRunner": {each.node_id: each.runner_id for each in assignments},
            },
            "hostsByNode": hosts,
            "ephemeralPort": ports[0],
            "contextLength": instance.capacity.context,
            "onDemand": instance.on_demand,
            "isDegraded": instance.is_degraded,
            "isMoving": instance.successor is not None,
            "problem": instance.problem,
            "isAbandoned": state.is_hopeless(instance),
            "openRequests": state.demand(instance.instance_id)[0],
            "draftModelId": instance.wish.draft.model_id if instance.wish.draft else None,
            "predictedTokensPerSecond": instance.tokens_per_second,
            "peakMemoryByNode": {each.node_id: size(state.runner(each).peak_memory) for each in assignments},
            "memoryByNode": {each.node_id: size(each.allocation.ram_bytes) for each in assignments},
        }
    }


def runner_shape(status: RunnerStatus) -> Json:
    details: Json = {}
    match status:
        case RunnerLoading(loaded, total):
            details = {"layersLoaded": loaded, "totalLayers": total}
        case RunnerReady():
            details = {"prefillServerPort": None}
        case RunnerFailed(failure, diagnostics):
            details = {"errorMessage": failure.message, "diagnostics": list(diagnostics)}
    return {type(status).__name__: details}
