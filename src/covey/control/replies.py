"""The life of a request on the node that holds its connection."""

import asyncio
import logging
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from covey.chat.reply import Finished, ReplyEvent
from covey.chat.request import ChatRequest
from covey.cluster.instances import Instance, InstanceId
from covey.control.placer import Placer
from covey.control.routes import ForRunner, Routes
from covey.control.view import ClusterView
from covey.errors import CoveyError, Failure, Fault
from covey.models.card import ModelCard
from covey.runner.protocol import Cancel, Event, RequestId, Submit, Ticket

_log = logging.getLogger(__name__)
# A request takes its default sampling from the model's card, which is known only once the model is found.
RequestBuilder = Callable[[ModelCard], ChatRequest]


class Reply:
    def __init__(self, ticket: Ticket) -> None:
        self.ticket = ticket
        self.instance: Instance | None = None
        self.is_complete = False  # its lead has finished with it
        self.events = asyncio.Queue[ReplyEvent]()


class Replies:
    def __init__(self, view: ClusterView, placer: Placer, routes: Routes) -> None:
        self._view, self._placer, self._routes = view, placer, routes
        self._open: dict[Ticket, Reply] = {}
        routes.events.listen(self._receive)

    @contextmanager
    def open(self, model_id: str, build: RequestBuilder, instance_id: InstanceId | None = None) -> Iterator[Reply]:
        """Read the reply's events up to `Finished` or a `Failure`. Leaving sooner cancels the work."""
        reply = Reply(Ticket(RequestId(uuid.uuid4().hex), self._view.node_id))
        self._open[reply.ticket] = reply
        escort = asyncio.create_task(self._escort(reply, model_id, build, instance_id))
        try:
            yield reply
        finally:
            del self._open[reply.ticket]
            escort.cancel()

    def fail_all(self, failure: Failure) -> None:
        for reply in self._open.values():
            reply.events.put_nowait(failure)

    def _receive(self, events: list[Event]) -> None:
        for ticket, event in events:
            if reply := self._open.get(ticket):
                reply.is_complete = isinstance(event, Finished | Failure)
                reply.events.put_nowait(event)

    async def _escort(self, reply: Reply, model_id: str, build: RequestBuilder, wanted: InstanceId | None) -> None:
        try:
            reply.instance = self._view.state.instance(wanted) if wanted else await self._placer.instance_for(model_id)
            await self._run(reply, reply.instance, build)
        except CoveyError as error:
            reply.events.put_nowait(error.failure)
        except Exception as error:
            _log.exception("Failed to route a request")
            reply.events.put_nowait(Failure(Fault.INTERNAL, f"The node failed: {error!r}"))

    async def _run(self, reply: Reply, instance: Instance, build: RequestBuilder) -> None:
        while self._require_working(instance) and not self._view.state.is_ready(instance):
            await self._view.changed()
        lead = instance.lead
        self._routes.commands.send(lead.node_id, ForRunner(lead.runner_id, Submit(reply.ticket, build(instance.card))))
        try:
            while self._require_working(instance):
                await self._view.changed()
        finally:
            if not reply.is_complete:
                self._routes.commands.send(lead.node_id, ForRunner(lead.runner_id, Cancel(reply.ticket)))

    def _require_working(self, instance: Instance) -> bool:
        if instance.instance_id not in self._view.state.instances:
            raise CoveyError(f"The instance of {instance.card.model_id} was deleted.", Fault.UNAVAILABLE)
        if failure := self._view.state.failure(instance):
            raise CoveyError.of(failure)
        return True
