"""One node's connection to the mesh."""

import contextlib
import json
import logging
import socket
import time
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import Any

import msgspec
import zenoh
from msgspec.structs import replace

from covey.errors import CoveyError, Failure, Fault
from covey.mesh.config import DISCOVERY_GROUP, MeshConfig, address_family, host_port, zenoh_settings
from covey.mesh.topics import Answer, Message, Service, Topic

EVERYONE = "all"
_log = logging.getLogger(__name__)
_encode = msgspec.msgpack.encode
# Zenoh's default would drop messages under load, and hold small ones back to batch them.
_RELIABLE: dict[str, Any] = {"congestion_control": zenoh.CongestionControl.BLOCK, "express": True}


def _direct(callback: Callable[[Any], object]) -> Any:
    return zenoh.handlers.Callback(callback, indirect=False)


def _free_port(host: str) -> int:
    """Zenoh can choose one too, but does not say which."""
    with socket.create_server((host, 0), family=address_family(host)) as probe:
        return int(probe.getsockname()[1])


def _zenoh_config(settings: dict[str, Any]) -> zenoh.Config:
    config = zenoh.Config()
    for key, value in settings.items():
        config.insert_json5(key, json.dumps(value))
    return config


def scout(seconds: float) -> dict[str, list[str]]:
    """The addresses of each node that answers discovery, whatever its key, by mesh id."""
    heard: dict[str, list[str]] = {}

    def note(hello: zenoh.Hello) -> None:
        heard[str(hello.zid)] = [str(locator).partition("/")[2] for locator in hello.locators]

    config = _zenoh_config({"scouting/multicast/address": DISCOVERY_GROUP})
    with contextlib.suppress(zenoh.ZError), zenoh.scout(_direct(note), what="peer", config=config):
        time.sleep(seconds)
    return heard


class Mesh:
    """Callbacks run on Zenoh's network threads, so they must hand their work on and return."""

    def __init__(self, config: MeshConfig) -> None:
        self._declarations: list[Callable[[zenoh.Session], object]] = []
        self._answering = ThreadPoolExecutor(64, thread_name_prefix="mesh")
        try:
            self._config = replace(config, port=_free_port(config.host)) if config.port == 0 else config
            self._open(self._config)
        except (zenoh.ZError, OSError) as error:
            address = host_port(config.host, config.port or 0)
            if "in use" in str(error):
                raise CoveyError(f"The mesh port {address} is in use. Choose another with --mesh-port.") from error
            raise CoveyError(f"Cannot open the mesh on {address}: {str(error).partition(' at /')[0]}") from error
        self.host, self.port = config.host, self._config.port or 0

    def _open(self, config: MeshConfig) -> None:
        self._session = zenoh.open(_zenoh_config(zenoh_settings(config)))
        self.id = str(self._session.zid())
        self._declared = [declare(self._session) for declare in self._declarations]

    def _declare(self, declare: Callable[[zenoh.Session], object]) -> None:
        self._declarations.append(declare)
        self._declared.append(declare(self._session))

    def reopen(self, more_peers: Sequence[str]) -> None:
        """Starts afresh, with a new id and all that was declared. Blocks."""
        self._session.close()  # type: ignore[no-untyped-call]
        peers = tuple(dict.fromkeys((*more_peers, *self._config.peers)))
        try:
            self._open(replace(self._config, peers=peers))
        except zenoh.ZError as error:  # its address is gone, until the next change
            _log.warning("Cannot open the mesh: %s", str(error).partition(" at /")[0])

    def only_to(self, peer: str) -> "Mesh":
        """A further session, which listens nowhere and dials one address."""
        return Mesh(MeshConfig(credentials=self._config.credentials, host=self.host, port=None, peers=(peer,)))

    def send(self, topic: Topic[Message], address: str, message: Message) -> None:
        with contextlib.suppress(zenoh.ZError):  # while it reopens, there is nobody to send to
            self._session.put(topic.key(address), _encode(message), **_RELIABLE)

    def listen(self, topic: Topic[Message], address: str, receive: Callable[[Message], object]) -> None:
        def deliver(sample: zenoh.Sample) -> None:
            try:
                message = topic.decode(sample.payload.to_bytes())
            except msgspec.DecodeError as error:
                _log.warning("Dropped a malformed message on %s: %s", sample.key_expr, error)
            else:
                receive(message)

        self._declare(lambda session: session.declare_subscriber(topic.key(address), _direct(deliver)))

    def serve(self, service: Service[Message, Answer], address: str, answer: Callable[[Message], Answer]) -> None:
        """`answer` runs on a thread of its own, and a `CoveyError` that it raises reaches the caller."""

        def respond(query: zenoh.Query) -> None:
            with query:
                try:
                    query.reply(query.key_expr, _encode(answer(service.decode(bytes(query.payload or b"")))))
                except CoveyError as error:
                    query.reply_err(_encode(error.failure))
                except (zenoh.ZError, CancelledError):  # this node is stopping
                    pass
                except Exception as error:
                    _log.exception("Failed to answer %s", query.key_expr)
                    query.reply_err(_encode(Failure(Fault.INTERNAL, f"A node failed: {error}")))

        def accept(query: zenoh.Query) -> None:
            self._answering.submit(respond, query)

        self._declare(lambda session: session.declare_queryable(service.key(address), _direct(accept)))

    def ask(self, service: Service[Message, Answer], address: str, question: Message, timeout: float = 60) -> Answer:
        """Blocks until the answer comes."""
        priority = zenoh.Priority.BACKGROUND if service.is_bulk else zenoh.Priority.DATA
        # Zenoh's own errors, such as a timeout, are not a `Failure`.
        with contextlib.suppress(zenoh.ZError, msgspec.DecodeError):
            for reply in self._session.get(
                service.key(address), payload=_encode(question), timeout=timeout, priority=priority, **_RELIABLE
            ):
                if reply.ok is not None:
                    return service.answers.decode(reply.ok.payload.to_bytes())
                raise CoveyError.of(
                    msgspec.msgpack.decode(bytes(reply.err.payload if reply.err else b""), type=Failure)
                )
        raise CoveyError("Another node did not answer.", Fault.UNAVAILABLE)

    def announce(self, group: str, name: str) -> None:
        """Be present in a group until this process ends or its links fail. The same in every protocol version."""
        self._declare(lambda session: session.liveliness().declare_token(f"covey/present/{group}/{name}"))

    def watch(self, group: str, changed: Callable[[str, bool], object]) -> None:
        """Calls `changed(name, is_present)` for everyone present now, and on each change."""
        prefix = f"covey/present/{group}/"

        def deliver(sample: zenoh.Sample) -> None:
            changed(str(sample.key_expr).removeprefix(prefix), sample.kind == zenoh.SampleKind.PUT)

        self._declare(
            lambda session: session.liveliness().declare_subscriber(f"{prefix}**", _direct(deliver), history=True)
        )

    def peer_hosts(self) -> dict[str, str]:
        """For each directly connected process's id, the address at which this one reaches it."""
        locators = {str(link.zid): link.dst for link in self._session.info.links()}
        return {peer: dst.partition("/")[2].rpartition(":")[0].strip("[]") for peer, dst in locators.items()}

    def close(self) -> None:
        with contextlib.suppress(zenoh.ZError):  # a peer that is gone does not say goodbye
            self._session.close()  # type: ignore[no-untyped-call]
        self._answering.shutdown(wait=False, cancel_futures=True)
