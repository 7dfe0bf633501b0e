"""OpenAI's chat completions."""

import time
from functools import partial
from typing import Any

from fastapi import APIRouter, Request
from msgspec.json import encode
from starlette.responses import JSONResponse, Response
from starlette.types import Send

from covey.api.bodies import documented, read_body
from covey.api.event_stream import INSTANCE_HEADER, Deferred, stream_reply
from covey.api.openai_request import ChatBody
from covey.api.problems import failure_body
from covey.api.services import Services
from covey.chat.reply import Accepted, Finished, PromptProgress, ReplyEvent, Text
from covey.cluster.instances import InstanceId
from covey.control.replies import Reply
from covey.errors import CoveyError, Failure

_PATH, _BENCH_PATH = "/v1/chat/completions", "/bench/chat/completions"
_DONE = b"data: [DONE]\n\n"


def _usage(finished: Finished) -> dict[str, Any]:
    return {
        "prompt_tokens": finished.prompt_tokens,
        "completion_tokens": finished.completion_tokens,
        "total_tokens": finished.prompt_tokens + finished.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": finished.cached_tokens},
        "completion_tokens_details": {
            "accepted_prediction_tokens": finished.accepted_guesses,
            "rejected_prediction_tokens": finished.guessed_tokens - finished.accepted_guesses,
        },
    }


def _statistics(finished: Finished, bytes_key: str) -> dict[str, Any]:
    is_exact = finished.cached_tokens >= finished.prompt_tokens - 1
    return {
        "prompt_tps": finished.prompt_rate,
        "generation_tps": finished.generation_rate,
        "prompt_tokens": finished.prompt_tokens,
        "generation_tokens": finished.completion_tokens,
        "peak_memory_usage": {bytes_key: finished.peak_memory},
        "prefix_cache_hit": "none" if not finished.cached_tokens else "exact" if is_exact else "partial",
    }


class _Completion:
    def __init__(self, reply: Reply, model_id: str, body: ChatBody) -> None:
        self._reply, self._model_id = reply, model_id
        self._head = {"id": f"chatcmpl-{reply.id}", "created": int(time.time()), "model": model_id}
        self._wants_usage_chunk = bool(body.stream_options and body.stream_options.include_usage)

    async def whole(self, is_benchmark: bool) -> Response:
        pieces = []
        while not isinstance(event := await self._reply.events.get(), Finished):
            if isinstance(event, Failure):
                raise CoveyError.of(event)
            if isinstance(event, Text):
                pieces.append(event.text)
        message = {"role": "assistant", "content": "".join(pieces) + event.text}
        choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": event.reason}
        extras = {"generation_stats": _statistics(event, "inBytes")} if is_benchmark else {}
        assert self._reply.instance
        return JSONResponse(
            {**self._head, "object": "chat.completion", "choices": [choice], "usage": _usage(event), **extras},
            headers={INSTANCE_HEADER: self._reply.instance.instance_id},
        )

    def _chunk(self, delta: dict[str, str] | None, reason: str | None = None, **extras: Any) -> bytes:
        choices = [] if delta is None else [{"index": 0, "delta": delta, "finish_reason": reason}]
        return b"data: %b\n\n" % encode({**self._head, "object": "chat.completion.chunk", "choices": choices, **extras})

    def render(self, event: ReplyEvent) -> bytes:
        match event:
            case Text(text):
                return self._chunk({"content": text})
            case Accepted():
                return self._chunk({"role": "assistant", "content": ""})
            case PromptProgress(processed, total):
                progress = {"model": self._model_id, "processed_tokens": processed, "total_tokens": total}
                return b": prefill_progress %b\n\n" % encode({"PrefillProgressChunk": progress})
            case Finished():
                # exo's clients fail on a chunk without choices, so only those who ask for OpenAI's get it.
                if self._wants_usage_chunk:
                    last = self._chunk({}, event.reason) + self._chunk(None, usage=_usage(event))
                else:
                    last = self._chunk({}, event.reason, usage=_usage(event))
                tail = self._chunk({"content": event.text}) if event.text else b""
                return tail + last + b": generation_stats %b\n\n" % encode(_statistics(event, "in_bytes")) + _DONE
            case Failure():
                return b"data: %b\n\n" % encode(failure_body(_PATH, event)) + _DONE


def routes(services: Services) -> APIRouter:
    router = APIRouter()

    @router.post(_PATH, openapi_extra=documented(ChatBody))
    @router.post(_BENCH_PATH, openapi_extra=documented(ChatBody), name="bench")
    async def chat(request: Request) -> Response:
        body, is_benchmark = await read_body(request, ChatBody), request.scope["path"] == _BENCH_PATH
        if not (model_id := body.model or services.settings.default_model):
            raise CoveyError("model: name one, or start the node with --default-model.")
        wanted = request.headers.get(INSTANCE_HEADER)
        opened = services.replies.open(
            model_id,
            partial(body.translate, cards=services.cards, is_benchmark=is_benchmark),
            InstanceId(wanted) if wanted else None,
        )
        if not body.stream:
            with opened as reply:
                return await _Completion(reply, model_id, body).whole(is_benchmark)

        async def write(send: Send) -> None:
            with opened as reply:
                await stream_reply(reply, _Completion(reply, model_id, body).render, send)

        return Deferred(write)

    return router
