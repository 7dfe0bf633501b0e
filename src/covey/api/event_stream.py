"""Server-sent events for one reply."""

import asyncio
from collections.abc import Awaitable, Callable

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from covey.chat.reply import Finished, ReplyEvent
from covey.control.replies import Reply
from covey.errors import CoveyError, Failure

INSTANCE_HEADER = "X-Covey-Instance"
KEEP_ALIVE_SECONDS = 10
KEEP_ALIVE = b": keep-alive\n\n"


class Deferred(Response):
    """A response that is written by a coroutine, which can hold a reply open for as long as it writes."""

    def __init__(self, write: Callable[[Send], Awaitable[None]]) -> None:
        super().__init__()
        self._write = write

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._write(send)


async def _next_events(reply: Reply) -> list[ReplyEvent]:
    """All that are waiting, up to the last one. None if there was a long silence."""
    try:
        async with asyncio.timeout(KEEP_ALIVE_SECONDS):
            events = [await reply.events.get()]
    except TimeoutError:
        return []
    while not reply.events.empty() and not isinstance(events[-1], Finished | Failure):
        events.append(reply.events.get_nowait())
    return events


async def stream_reply(reply: Reply, render: Callable[[ReplyEvent], bytes], send: Send) -> None:
    """Holds the headers back until the first event or silence, so that a refusal can still have its own status."""
    events = await _next_events(reply)
    if events and isinstance(events[0], Failure):
        raise CoveyError.of(events[0])
    headers = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    if reply.instance:
        headers[INSTANCE_HEADER] = reply.instance.instance_id
    raw_headers = [(name.lower().encode(), value.encode()) for name, value in headers.items()]
    await send({"type": "http.response.start", "status": 200, "headers": raw_headers})
    while True:
        is_last = bool(events) and isinstance(events[-1], Finished | Failure)
        body = b"".join(map(render, events)) or KEEP_ALIVE
        await send({"type": "http.response.body", "body": body, "more_body": not is_last})
        if is_last:
            return
        events = await _next_events(reply)
