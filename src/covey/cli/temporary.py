"""Nodes that live only as long as the command that needs them."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import msgspec

from covey.cli.client import NodeClient, running_node
from covey.config.home import Address, Home
from covey.config.settings import Settings
from covey.errors import CoveyError, Fault
from covey.hardware.host import default_threads, read_memory
from covey.mesh.keys import generate_key
from covey.worker.resources import ram_budget

_JOIN_SECONDS, _DISCOVERY_SECONDS = 30, 3
_PRIVATE_API = {"host": "127.0.0.1", "port": 0, "mesh_port": 0}


@contextmanager
def _guest(settings: Settings, changes: dict[str, Any]) -> Iterator["subprocess.Popen[str]"]:
    # In its own session, so that Ctrl-C stops a reply and not the node.
    command, pipe = [sys.executable, "-P", "-m", "covey.cli.guest"], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, encoding="utf-8", start_new_session=True) as process:
        settings = Settings.model_validate(settings.model_dump() | changes)
        print(settings.model_dump_json(exclude_defaults=True, ensure_ascii=True), file=process.stdin, flush=True)
        yield process


def _address(process: "subprocess.Popen[str]") -> Address:
    assert process.stdout
    answer = msgspec.json.decode(process.stdout.readline() or '"A node failed to start."', type=Address | str)
    if isinstance(answer, str):
        raise CoveyError(answer)
    assert isinstance(answer, Address)
    return answer


def _wait_for_nodes(client: NodeClient, count: int, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while True:
        links = client.state()["topology"]["connections"]
        if len(links) >= count and all(len(sinks) == len(links) - 1 for sinks in links.values()):
            return True
        if time.monotonic() > deadline:
            return False
        time.sleep(0.05)


@contextmanager
def local_cluster(settings: Settings, count: int) -> Iterator[NodeClient]:
    """Nodes on loopback that share this machine evenly, and share its store so that nothing is fetched twice."""
    linked = Home(settings.home).linked_models
    shared = {
        **_PRIVATE_API,
        "api_key": generate_key(),
        "cluster_key": generate_key(),
        "mesh_host": "127.0.0.1",
        "no_discovery": True,
        "no_worker": False,
        "store": settings.store_folder,
        "models_dir": [*settings.models_dir, *([linked] if linked.is_dir() else [])],
        "threads": settings.threads or max(1, default_threads() // count),
        "memory_limit": f"{settings.memory_limit or ram_budget(read_memory(), 0, None) // count}B",
    }
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="covey-")))

        def start(number: int, peers: list[str]) -> "subprocess.Popen[str]":
            own = {"home": folder / str(number), "name": f"local-{number}", "peer": peers}
            return stack.enter_context(_guest(settings, shared | own))

        first = _address(start(1, []))
        for process in [start(number, [f"127.0.0.1:{first.mesh_port}"]) for number in range(2, count + 1)]:
            _address(process)
        client = NodeClient(first.url, first.api_key)
        if not _wait_for_nodes(client, count, _JOIN_SECONDS):
            raise CoveyError(f"The {count} local nodes did not find each other.", Fault.UNAVAILABLE)
        yield client


@contextmanager
def node_for_the_occasion(
    settings: Settings, local_nodes: int | None, nodes: int | None
) -> Iterator[tuple[NodeClient, bool]]:
    """A node to talk to, and whether it will be gone afterwards."""
    if local_nodes:
        if nodes not in (None, local_nodes):
            raise CoveyError("--local-nodes uses all the nodes that it starts. Leave --nodes out.")
        with local_cluster(settings, local_nodes) as client:
            yield client, True
    elif running := running_node(settings):
        yield running, False
    else:
        with _guest(settings, _PRIVATE_API) as process:
            address = _address(process)
            client = NodeClient(address.url, address.api_key)
            if settings.peer or (
                not settings.no_discovery and (settings.cluster_key or Home(settings.home).cluster_key())
            ):
                _wait_for_nodes(client, nodes or 2, _DISCOVERY_SECONDS)
            yield client, True
