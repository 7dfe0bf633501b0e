"""The routes that show and change the cluster."""

import uuid
from typing import Any, Literal

from fastapi import APIRouter, Request
from msgspec.structs import replace
from pydantic import BaseModel, Field
from starlette.responses import JSONResponse, Response

from covey.api.bodies import documented, read_body
from covey.api.exo_shapes import Json, card_shape, instance_shape, model_shape
from covey.api.exo_state import state_shape
from covey.api.services import Services
from covey.cluster.instances import InstanceId
from covey.cluster.placement import Wish
from covey.errors import CoveyError, Fault


class PlaceBody(BaseModel):
    model_id: str
    sharding: Literal["Pipeline", "Tensor"] = "Pipeline"
    instance_meta: Literal["MlxRing", "MlxJaccl"] = "MlxRing"
    min_nodes: int = Field(1, ge=1, le=1 << 16)
    max_nodes: int | None = Field(None, ge=1, le=1 << 16)
    context_length: int | None = Field(None, ge=16, le=1 << 24)

    def wish(self, defaults: Wish) -> Wish:
        if self.instance_meta == "MlxJaccl":
            raise CoveyError("RDMA links (MlxJaccl) are not supported. Use MlxRing.")
        if self.max_nodes is not None and self.max_nodes < self.min_nodes:
            raise CoveyError("max_nodes is less than min_nodes.")
        return replace(
            defaults,
            sharding="tensor" if self.sharding == "Tensor" else "pipeline",
            min_nodes=self.min_nodes,
            max_nodes=self.max_nodes,
            context=self.context_length,
        )


def _receipt(**extras: Any) -> Json:
    return {"message": "Command received.", "command_id": str(uuid.uuid4()), **extras}


def _descend(value: Any, path: str) -> Any:
    for step in filter(None, path.split("/")):
        children = {str(index): item for index, item in enumerate(value)} if isinstance(value, list) else value
        if not isinstance(children, dict) or step not in children:
            raise CoveyError(f"The state has nothing at {path}.", Fault.NOT_FOUND)
        value = children[step]
    return value


def routes(services: Services) -> APIRouter:
    router, view, placer = APIRouter(), services.view, services.placer

    @router.get("/health")
    async def health() -> Json:
        return {"status": "ok"}

    @router.get("/node_id")
    async def node_id() -> str:
        return view.node_id

    @router.get("/state")
    async def state() -> Response:
        return JSONResponse(state_shape(view.state))

    @router.get("/state/{path:path}")
    async def part_of_state(path: str) -> Response:
        return JSONResponse(_descend(state_shape(view.state), path))

    @router.get("/models")
    @router.get("/v1/models")
    async def models(status: str | None = None) -> Json:
        placed = [] if status == "downloaded" else [instance.card for instance in view.state.instances.values()]
        cards = {card.model_id: card for card in (*await placer.holdings(), *placed)}
        return {"object": "list", "data": [model_shape(cards[model_id]) for model_id in sorted(cards)]}

    @router.post("/place_instance", openapi_extra=documented(PlaceBody))
    async def place_instance(request: Request) -> Json:
        body = await read_body(request, PlaceBody)
        instance = await placer.place(body.model_id, body.wish(placer.defaults))
        return _receipt(model_card=card_shape(instance.card), instance_id=instance.instance_id)

    @router.get("/instance/{instance_id}")
    async def instance(instance_id: InstanceId) -> Json:
        return instance_shape(view.state.instance(instance_id), view.state)

    @router.delete("/instance/{instance_id}")
    async def delete_instance(instance_id: InstanceId) -> Json:
        await placer.delete(instance_id)
        return _receipt(instance_id=instance_id)

    return router
