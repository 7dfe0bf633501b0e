"""The routes that show the cluster."""

from typing import Any

from fastapi import APIRouter
from starlette.responses import JSONResponse, Response

from covey.api.exo_shapes import Json, model_shape
from covey.api.exo_state import state_shape
from covey.api.services import Services
from covey.errors import CoveyError, Fault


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
        return JSONResponse(state_shape(view.state, services.history.last_index))

    @router.get("/state/{path:path}")
    async def part_of_state(path: str) -> Response:
        return JSONResponse(_descend(state_shape(view.state, services.history.last_index), path))

    @router.get("/events")
    async def events() -> Response:
        return JSONResponse(list(services.history.events))

    @router.get("/models")
    @router.get("/v1/models")
    async def models(status: str | None = None) -> Json:
        placed = [] if status == "downloaded" else [instance.card for instance in view.state.instances.values()]
        cards = {card.model_id: card for card in (*await placer.holdings(), *placed)}
        return {"object": "list", "data": [model_shape(cards[model_id]) for model_id in sorted(cards)]}

    return router
