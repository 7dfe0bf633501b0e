"""What a node and its runner tell each other over their private socket."""

from typing import NewType

import msgspec
from msgspec import Struct

from covey.chat.reply import ReplyEvent
from covey.chat.request import ChatRequest
from covey.cluster.instances import Instance, NodeId
from covey.cluster.reports import RunnerStatus
from covey.mesh.config import Credentials

RequestId = NewType("RequestId", str)
LENGTH_BYTES = 4


class Start(Struct, frozen=True, tag=True):
    instance: Instance
    rank: int
    weights: tuple[bytes, ...]  # paths
    in_place: bool  # the weights are the user's own files, not a folder of the store
    threads: int
    credentials: Credentials | None
    host: str
    peers: tuple[str, ...]  # HOST:PORT of every lower rank


class Ticket(Struct, frozen=True, array_like=True):
    """Names a request, and the node that holds its connection."""

    request_id: RequestId
    origin: NodeId


class Submit(Struct, frozen=True, tag=True):
    ticket: Ticket
    request: ChatRequest


class Cancel(Struct, frozen=True, tag=True):
    ticket: Ticket


class StatusChanged(Struct, frozen=True, tag=True):
    status: RunnerStatus


class Listening(Struct, frozen=True, tag=True):
    port: int


Event = tuple[Ticket, ReplyEvent]


class Events(Struct, frozen=True, tag=True):
    events: list[Event]


ToRunner = Start | Submit | Cancel
FromRunner = StatusChanged | Listening | Events


def frame(message: ToRunner | FromRunner) -> bytes:
    data = msgspec.msgpack.encode(message)
    return len(data).to_bytes(LENGTH_BYTES) + data
