"""One process's connection to the mesh."""

import json
import logging
import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import msgspec
import zenoh

from covey.errors import CoveyError, Failure, Fault
from covey.mesh.config import MeshConfig, host_port, zenoh_settings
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
    with socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
        return int(probe.getsockname()[1])


class Outlet:
    """A declared route for one topic and address: cheaper for each message than `Mesh.send`."""

    def __init__(self, publisher: zenoh.Publisher) -> None:
        self._publisher = publisher

    def send(self, message: object) -> None:
        self._publisher.put(_encode(message))


class Mesh:
    """Callbacks run on Zenoh's network threads, so they must hand their work on and return."""

    def __init__(self, config: MeshConfig) -> None:
        settings = zenoh.Config()
        try:
            config = msgspec.structs.replace(config, port=config.port or _free_port(config.host))
            for key, value in zenoh_settings(config).items():
                settings.insert_json5(key, json.dumps(value))
            self._session = zenoh.open(settings)
        except (zenoh.ZError, OSError) as error:
            address = host_port(config.host, config.port)
            if "in use" in str(error):
                raise CoveyError(f"The mesh port {address} is in use. Choose another with --mesh-port.") from error
            raise CoveyError(f"Cannot open the mesh on {address}: {str(error).partition(' at /')[0]}") from error
        self.id = str(self._session.zid())
        self.host, self.port = config.host, config.port
        self._declared: list[object] = []
        self._answering = ThreadPoolExecutor(8, thread_name_prefix="mesh")

    def send(self, topic: Topic[Message], address: str, message: Message) -> None:
        self._session.put(topic.key(address), _encode(message), **_RELIABLE)

    def outlet(self, topic: Topic[Any], address: str) -> Outlet:
        return Outlet(self._session.declare_publisher(topic.key(address), **_RELIABLE))

    def listen(self, topic: Topic[Message], address: str, receive: Callable[[Message], object]) -> None:
        def deliver(sample: zenoh.Sample) -> None:
            try:
                message = topic.decode(sample.payload.to_bytes())
            except msgspec.DecodeError as error:
                _log.warning("Dropped a malformed message on %s: %s", sample.key_expr, error)
            else:
                receive(message)

        self._declared.append(self._session.declare_subscriber(topic.key(address), _direct(deliver)))

    def serve(self, service: Service[Message, Answer], address: str, answer: Callable[[Message], Answer]) -> None:
        """`answer` runs on a thread of its own, and a `CoveyError` that it raises reaches the caller."""

        def respond(query: zenoh.Query) -> None:
            with query:
                try:
                    query.reply(query.key_expr, _encode(answer(service.decode(bytes(query.payload or b"")))))
                except CoveyError as error:
                    query.reply_err(_encode(error.failure))
                except Exception as error:
                    _log.exception("Failed to answer %s", query.key_expr)
                    query.reply_err(_encode(Failure(Fault.INTERNAL, f"A node failed: {error}")))

        handler = _direct(lambda query: self._answering.submit(respond, query))
        self._declared.append(self._session.declare_queryable(service.key(address), handler))

    def ask(self, service: Service[Message, Answer], address: str, question: Message, timeout: float = 60) -> Answer:
        """Blocks until the answer comes."""
        replies = self._session.get(service.key(address), payload=_encode(question), timeout=timeout, **_RELIABLE)
        for reply in replies:
            if reply.ok is not None:
                return service.answers.decode(reply.ok.payload.to_bytes())
            try:
                failure = msgspec.msgpack.decode(bytes(reply.err.payload if reply.err else b""), type=Failure)
            except msgspec.DecodeError:  # Zenoh's own error, such as a timeout
                break
            raise CoveyError.of(failure)
        raise CoveyError("Another node did not answer. Try again.", Fault.UNAVAILABLE)

    def announce(self, group: str, name: str) -> None:
        """Be present in a group until this process ends or its links fail. The same in every protocol version."""
        self._declared.append(self._session.liveliness().declare_token(f"covey/present/{group}/{name}"))

    def watch(self, group: str, changed: Callable[[str, bool], object]) -> None:
        """Calls `changed(name, is_present)` for everyone present now, and on each change."""
        prefix = f"covey/present/{group}/"

        def deliver(sample: zenoh.Sample) -> None:
            changed(str(sample.key_expr).removeprefix(prefix), sample.kind == zenoh.SampleKind.PUT)

        liveliness = self._session.liveliness()
        self._declared.append(liveliness.declare_subscriber(f"{prefix}**", _direct(deliver), history=True))

    def peer_hosts(self) -> dict[str, str]:
        """For each directly connected process's id, the address at which this one reaches it."""
        locators = {str(link.zid): link.dst for link in self._session.info.links()}
        return {peer: dst.partition("/")[2].rpartition(":")[0].strip("[]") for peer, dst in locators.items()}

    def close(self) -> None:
        self._answering.shutdown(wait=False, cancel_futures=True)
        self._session.close()  # type: ignore[no-untyped-call]
