"""One reply in the making: from logits to text events."""

import resource
import sys
import time

import numpy as np
from numpy.typing import NDArray

from covey.chat.reply import Finished, FinishReason, ReplyEvent, Text
from covey.chat.request import ChatRequest
from covey.chat.stops import StopFilter
from covey.chat.tokenizer import Tokenizer
from covey.errors import Failure, Fault
from covey.runner.protocol import Ticket
from covey.runner.sampler import Sampler


def _peak_memory() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


class Generation:
    def __init__(self, ticket: Ticket, request: ChatRequest, prompt: list[int], tokenizer: Tokenizer, context: int):
        self.ticket = ticket
        self.tokens = prompt  # grows with the reply
        self.prompt_length = len(prompt)
        self.length_limit = min(context, len(prompt) + (request.max_tokens or context))
        self.is_over = False
        self._stop_tokens = tokenizer.format.stop_tokens
        self._sampler = Sampler(request.sampling, tokenizer.format.suppressed_tokens)
        self._decode = tokenizer.decoder()
        self._stops = StopFilter(request.stop)
        self._started_at = self._first_token_at = 0.0

    def mark_started(self) -> None:
        self._started_at = self._started_at or time.perf_counter()

    def advance(self, logits: NDArray[np.float32]) -> list[ReplyEvent]:
        """Adds one token, chosen from the logits that follow the last."""
        try:
            token = self._sampler.sample(logits, self.tokens)
        except FloatingPointError as error:
            self.is_over = True
            return [Failure(Fault.INTERNAL, f"Cannot go on: {error}. The model's file may be damaged.")]
        self.tokens.append(token)
        self._first_token_at = self._first_token_at or time.perf_counter()

        ends = token in self._stop_tokens
        text = "" if ends else self._stops.push(self._decode(token))
        if ends or self._stops.stopped:
            return self._finish(text, "stop")
        if len(self.tokens) >= self.length_limit:
            return self._finish(text, "length")
        return [Text(text)] if text else []

    def _finish(self, text: str, reason: FinishReason) -> list[ReplyEvent]:
        self.is_over = True
        text += self._stops.flush()
        finished = Finished(
            reason,
            prompt_tokens=self.prompt_length,
            completion_tokens=len(self.tokens) - self.prompt_length,
            prompt_seconds=self._first_token_at - self._started_at,
            generation_seconds=time.perf_counter() - self._first_token_at,
            peak_memory=_peak_memory(),
        )
        return [Text(text), finished] if text else [finished]
