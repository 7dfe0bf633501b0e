"""Wires a node's parts together. Nothing else does."""

import asyncio
import logging
import secrets
from collections.abc import Callable
from contextlib import ExitStack, closing

from covey.api.app import create_app
from covey.api.guard import Access
from covey.api.server import HttpServer, listen
from covey.api.services import Services
from covey.cluster.instances import NodeId, Wish
from covey.cluster.reports import NodeReport
from covey.config.home import Address, Home
from covey.config.settings import Settings, is_loopback
from covey.control.finder import ModelFinder
from covey.control.placer import Placer
from covey.control.replies import Replies
from covey.control.routes import Routes
from covey.control.view import ClusterView
from covey.errors import CoveyError, Failure, Fault
from covey.hardware.devices import Cpu
from covey.hardware.host import default_threads, read_identity, read_memory
from covey.mesh.config import MeshConfig
from covey.mesh.keys import Authority
from covey.mesh.session import Mesh
from covey.models.library import Library
from covey.models.store import Store
from covey.worker.fetching import Fetcher
from covey.worker.resources import find_devices, ram_budget
from covey.worker.supervisor import Workshop
from covey.worker.worker import Worker

_log = logging.getLogger(__name__)


def _check(settings: Settings, has_key: bool) -> None:
    if not is_loopback(settings.host) and not (settings.api_key or settings.no_auth):
        raise CoveyError(f"--host {settings.host} opens the API to other machines. Add --api-key KEY, or --no-auth.")
    mesh_hosts = [settings.mesh_host or "localhost", *(peer.rpartition(":")[0] for peer in settings.peer)]
    if not has_key and not all(map(is_loopback, mesh_hosts)):
        raise CoveyError("A node talks to other machines only with a cluster key. Run `covey key` or `covey join KEY`.")
    for folder in settings.models_dir:
        if not folder.is_dir():
            raise CoveyError(f"--models-dir {folder} is not a folder.")


def _mesh_config(settings: Settings, authority: Authority | None) -> MeshConfig:
    return MeshConfig(
        credentials=authority.issue() if authority else None,
        host=settings.mesh_host or ("0.0.0.0" if authority else "127.0.0.1"),
        port=settings.mesh_port,
        peers=tuple(settings.peer),
        discovery=not settings.no_discovery,
        gossip=True,
    )


async def _first_report(settings: Settings, node_id: NodeId, mesh: Mesh) -> NodeReport:
    cpu, gpus = (Cpu(), ()) if settings.no_worker else await find_devices(settings.threads or default_threads())
    memory = read_memory()
    return NodeReport(
        node_id=node_id,
        boot=secrets.token_hex(8),
        mesh_id=mesh.id,
        mesh_host=None if mesh.host in ("0.0.0.0", "::") else mesh.host,
        mesh_port=mesh.port,
        name=settings.name,
        identity=read_identity(),
        memory=memory,
        is_worker=not settings.no_worker,
        cpu=cpu,
        ram_budget=ram_budget(memory, 0, settings.memory_limit),
        gpus=gpus,
    )


async def run_node(settings: Settings, stop: asyncio.Event, on_ready: Callable[[Address], object]) -> None:
    home = Home(settings.home)
    key = settings.cluster_key or home.cluster_key()
    _check(settings, key is not None)
    authority = Authority(key) if key else None
    with ExitStack() as resources:
        resources.enter_context(home.occupy())
        listener, url = listen(settings.host, settings.port)
        resources.enter_context(listener)
        mesh = resources.enter_context(closing(Mesh(_mesh_config(settings, authority))))
        node_id = NodeId(home.node_id())
        own = await _first_report(settings, node_id, mesh)

        # No await from here to the task group: others must not see this node before all its services answer.
        store = Store(settings.store_folder)
        finder = ModelFinder(
            mesh, node_id, Library([*settings.models_dir, home.linked_models]), store, settings.offline
        )
        view, routes = ClusterView(mesh, own), Routes(mesh, node_id)
        wish = Wish(context_limit=settings.context, sequences=settings.max_concurrent, kv_type=settings.kv_type)
        placer = Placer(mesh, view, finder, wish, settings.download_limit)
        replies = Replies(view, placer, routes)
        workshop = Workshop(
            view, routes, Fetcher(finder, store), settings, mesh.host, authority.issue if authority else None
        )
        worker = Worker(workshop, settings.memory_limit)
        access = Access(settings.api_key, tuple(settings.allow_origin), loopback_only=is_loopback(settings.host))
        server = HttpServer(create_app(Services(view, placer, replies, settings.default_model), access))

        async with asyncio.TaskGroup() as tasks:
            background = [tasks.create_task(view.keep_reporting(worker.observe)), tasks.create_task(worker.run())]
            serving = tasks.create_task(server.serve([listener]))
            home.publish(address := Address(url, settings.api_key, mesh.port))
            _log.info("Node %s serves %s with %d thread(s).", own.name, url, own.cpu.threads)
            if authority is None:
                _log.info("It has no cluster key, so it stays on this machine. `covey key` makes one.")
            on_ready(address)

            await stop.wait()
            replies.fail_all(Failure(Fault.UNAVAILABLE, f"Node {own.name} is shutting down."))
            server.should_exit = True
            await serving
            for task in background:
                task.cancel()
