"""One reply in the making: from logits to text events."""

import time
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from covey.chat.reply import Finished, FinishReason, ReplyEvent, Text
from covey.chat.request import ChatRequest
from covey.chat.stops import StopFilter
from covey.chat.tokenizer import Tokenizer
from covey.errors import Failure, Fault
from covey.hardware.host import peak_memory
from covey.runner.protocol import Ticket
from covey.runner.sampler import Sampler
from covey.runner.speculation import Lookup


class Generation:
    def __init__(
        self,
        ticket: Ticket,
        request: ChatRequest,
        prompt: list[int],
        tokenizer: Tokenizer,
        context: int,
        already_sent: Sequence[int] = (),
    ) -> None:
        """`already_sent` is the start of the reply, from an instance that broke."""
        self.ticket, self.request = ticket, request
        self.tokens = [*prompt, *already_sent]  # grows with the reply
        self.prompt_length = len(prompt)
        self.length_limit = min(context, len(prompt) + (request.max_tokens or context))
        self.lookup = Lookup(self.tokens) if request.speculates else None
        self.is_over = False
        self.guessed_tokens = self.accepted_guesses = self._cached_tokens = 0
        self._stop_tokens = tokenizer.format.stop_tokens
        suppressed = (*tokenizer.format.suppressed_tokens, *(self._stop_tokens if request.ignores_end else ()))
        self.sampler = Sampler(request.sampling, suppressed, already_sent)
        self._decode = tokenizer.decoder()
        self._stops = StopFilter(request.stop)
        for token in already_sent:
            self._stops.push(self._decode(token))
        self._reported = len(self.tokens)
        self._started_at = self._first_token_at = 0.0

    def mark_started(self, cached_tokens: int) -> None:
        if not self._started_at:
            self._started_at, self._cached_tokens = time.perf_counter(), min(cached_tokens, self.prompt_length)

    def advance(self, logits: NDArray[np.float32]) -> list[ReplyEvent]:
        """Adds one token, chosen from the logits that follow the last."""
        try:
            token = self.sampler.sample(logits, self.tokens)
        except FloatingPointError as error:
            self.is_over = True
            return [Failure(Fault.INTERNAL, f"Cannot go on: {error}. The model's file may be damaged.")]
        self.tokens.append(token)
        if self.lookup:
            self.lookup.advance()
        self._first_token_at = self._first_token_at or time.perf_counter()

        ends = token in self._stop_tokens
        text = "" if ends else self._stops.push(self._decode(token))
        if ends or self._stops.stopped:
            return [self.finish("stop", text)]
        if len(self.tokens) >= self.length_limit:
            return [self.finish("length", text)]
        if not text:
            return []
        reported, self._reported = self._reported, len(self.tokens)
        return [Text(text, self.tokens[reported:], reported - self.prompt_length)]

    def finish(self, reason: FinishReason, text: str = "") -> Finished:
        self.is_over = True
        return Finished(
            reason,
            text + self._stops.flush(),
            self._reported - self.prompt_length,
            prompt_tokens=self.prompt_length,
            completion_tokens=len(self.tokens) - self.prompt_length,
            prompt_seconds=self._first_token_at - self._started_at,
            generation_seconds=time.perf_counter() - self._first_token_at if self._first_token_at else 0,
            peak_memory=peak_memory(),
            cached_tokens=self._cached_tokens,
            guessed_tokens=self.guessed_tokens,
            accepted_guesses=self.accepted_guesses,
        )
