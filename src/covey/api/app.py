"""Assembles the routes."""

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from starlette.types import ASGIApp

from covey import __version__
from covey.api import downloads, instances, management, models, openai_chat
from covey.api.guard import Access, Guard
from covey.api.problems import error_response, failure_response, invalid_request_response
from covey.api.services import Services
from covey.errors import CoveyError


def create_app(services: Services, access: Access) -> ASGIApp:
    # FastAPI's documentation pages would load scripts from another site.
    app = FastAPI(title="covey", version=__version__, docs_url=None, redoc_url=None)
    app.include_router(openai_chat.routes(services))
    app.include_router(instances.routes(services))
    app.include_router(models.routes(services))
    app.include_router(downloads.routes(services))
    app.include_router(management.routes(services))

    @app.exception_handler(CoveyError)
    async def explain(request: Request, error: CoveyError) -> Response:
        return failure_response(request.scope["path"], error.failure)

    @app.exception_handler(ValidationError)
    async def explain_body(request: Request, error: ValidationError) -> Response:
        return invalid_request_response(request.scope["path"], error.errors())

    @app.exception_handler(RequestValidationError)
    async def explain_query(request: Request, error: RequestValidationError) -> Response:
        return invalid_request_response(request.scope["path"], error.errors())

    @app.exception_handler(HTTPException)
    async def explain_route(request: Request, error: HTTPException) -> Response:
        path = request.scope["path"]
        return error_response(path, error.status_code, f"{request.method} {path}: {error.detail}.")

    guarded = Guard(app, access)
    if not access.origins:
        return guarded
    return CORSMiddleware(guarded, allow_origins=access.origins, allow_methods=["*"], allow_headers=["*"])
