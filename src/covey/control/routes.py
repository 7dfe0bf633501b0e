"""Carries requests to the node that runs an instance's lead, and reply events back. No other node sees them."""

from collections.abc import Callable
from typing import Generic

from msgspec import Struct

from covey.cluster.instances import NodeId, RunnerId
from covey.control.view import on_loop
from covey.mesh.session import Mesh, Outlet
from covey.mesh.topics import Message, Topic
from covey.runner.protocol import Cancel, Event, Submit


class ForRunner(Struct, frozen=True):
    runner_id: RunnerId
    command: Submit | Cancel


class Route(Generic[Message]):
    """Messages between nodes' event loops. One to this node itself skips the mesh."""

    def __init__(self, mesh: Mesh, node_id: NodeId, topic: Topic[Message]) -> None:
        self._mesh, self._node_id, self._topic = mesh, node_id, topic
        self._outlets: dict[NodeId, Outlet] = {}

    def listen(self, receive: Callable[[Message], None]) -> None:
        self._receive = receive
        self._mesh.listen(self._topic, self._node_id, on_loop(receive))

    def send(self, node_id: NodeId, message: Message) -> None:
        if node_id == self._node_id:
            self._receive(message)
            return
        if node_id not in self._outlets:
            self._outlets[node_id] = self._mesh.outlet(self._topic, node_id)
        self._outlets[node_id].send(message)


class Routes:
    def __init__(self, mesh: Mesh, node_id: NodeId) -> None:
        self.commands = Route(mesh, node_id, Topic[ForRunner]("commands", ForRunner))
        self.events = Route(mesh, node_id, Topic[list[Event]]("events", list[Event]))
