"""Creates and deletes instances. The coordinator alone places them, so that no memory is given out twice."""

import asyncio
import logging
import uuid

from msgspec import Struct

from covey.cluster.instances import Instance, InstanceId, Wish
from covey.cluster.placement import instantiate, plan
from covey.cluster.records import Record
from covey.control.finder import ModelFinder
from covey.control.view import ClusterView
from covey.errors import CoveyError
from covey.mesh.session import Mesh
from covey.mesh.topics import Service
from covey.models.card import ModelCard
from covey.models.ids import parse_model_id
from covey.models.source import HubOrigin
from covey.units import format_size

_log = logging.getLogger(__name__)


class _Order(Struct, frozen=True):
    card: ModelCard
    wish: Wish
    reuse: bool  # any working instance of the same weights will do
    ids: tuple[str, ...] = ()  # the instance's and then its runners', if the caller chose them


_PLACE = Service("place", _Order, Record)


def new_id() -> str:
    return str(uuid.uuid4())


class Placer:
    def __init__(self, mesh: Mesh, view: ClusterView, finder: ModelFinder, defaults: Wish, download_limit: int) -> None:
        self.defaults = defaults
        self._mesh, self._view, self._finder, self._download_limit = mesh, view, finder, download_limit
        self._placing = asyncio.Lock()
        loop = asyncio.get_running_loop()
        mesh.serve(
            _PLACE, view.node_id, lambda order: asyncio.run_coroutine_threadsafe(self._fill(order), loop).result()
        )

    async def holdings(self) -> list[ModelCard]:
        return await asyncio.to_thread(self._finder.holdings, list(self._view.state.nodes))

    async def place(self, card: ModelCard, wish: Wish, ids: tuple[str, ...] = ()) -> Instance:
        return await self._send(_Order(card, wish, reuse=False, ids=ids))

    async def instance_for(self, model_id: str) -> Instance:
        """A working instance of the model, placed now if there is none."""
        model = parse_model_id(model_id)
        for instance in self._view.state.working_instances():
            if instance.card.answers_to(model):
                return instance
        card = await self.find(model_id)
        await self._check_download(card)
        return await self._send(_Order(card, self.defaults, reuse=True))

    async def delete(self, instance_id: InstanceId) -> None:
        self._view.write(self._view.state.instance(instance_id).instance_id, None)
        await self._view.settle()

    async def find(self, model_id: str) -> ModelCard:
        return await asyncio.to_thread(self._finder.card, model_id, list(self._view.state.nodes))

    async def _check_download(self, card: ModelCard) -> None:
        if not isinstance(card.source.origin, HubOrigin) or card.download_bytes <= self._download_limit:
            return
        placed = [instance.card for instance in self._view.state.working_instances()]
        if all(other.source != card.source for other in (*placed, *await self.holdings())):
            raise CoveyError(
                f"{card.model_id} is a download of {format_size(card.download_bytes)}, and a chat request may start "
                f"at most {format_size(self._download_limit)} (--download-limit). Run `covey load {card.model_id}`."
            )

    async def _send(self, order: _Order) -> Instance:
        record = await asyncio.to_thread(self._mesh.ask, _PLACE, self._view.state.coordinator, order)
        self._view.absorb([record])
        await self._view.settle()
        assert record.value
        return record.value

    async def _fill(self, order: _Order) -> Record:
        async with self._placing:
            await self._view.settle()
            state, nodes, card = self._view.state, self._view.state.nodes, order.card
            for instance in state.working_instances() if order.reuse else ():
                if instance.card.source.key == card.source.key:
                    return state.records[instance.instance_id]
            if order.ids and InstanceId(order.ids[0]) in state.instances:
                raise CoveyError(f"The instance {order.ids[0]} already exists.")
            planned = await asyncio.to_thread(plan, card, state.offers(), order.wish)
            for instance in state.instances.values():
                if instance.card.model_id == card.model_id and state.failure(instance):
                    self._view.write(instance.instance_id, None)
            instance = instantiate(planned, card, order.wish, nodes, iter(order.ids).__next__ if order.ids else new_id)
            _log.info("Placed %s on %s.", card.model_id, ", ".join(each.node_name for each in instance.assignments))
            return self._view.write(instance.instance_id, instance)
