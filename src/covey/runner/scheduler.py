"""Chooses each batch, and accounts for the KV cells of all stages. It knows nothing of engines or transport."""

from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from covey.chat.reply import Accepted, PromptProgress
from covey.engines.stage import Span
from covey.errors import Failure, Fault
from covey.models.capacity import Capacity
from covey.runner.generation import Generation
from covey.runner.protocol import Event, Ticket
from covey.runner.steps import CacheEdit, Step, Truncate

MAX_WAITING = 256
# A request is admitted with room for its prompt and this much reply. One that outgrows the pool displaces the newest.
REPLY_RESERVE = 256


@dataclass(eq=False)
class Seat:
    """A request's stay in the KV cache."""

    generation: Generation
    sequence: int
    sent: int = 0  # tokens handed to the stages
    is_held: bool = True

    @property
    def unsent(self) -> int:
        return len(self.generation.tokens) - self.sent

    @property
    def is_decoding(self) -> bool:
        return self.unsent <= 1 and len(self.generation.tokens) > self.generation.prompt_length


class Batch(NamedTuple):
    step: Step
    tokens: list[int]
    seats: list[Seat]  # one for each span


def _claim(generation: Generation) -> int:
    return min(generation.length_limit, len(generation.tokens) + REPLY_RESERVE)


class Scheduler:
    def __init__(self, capacity: Capacity, stages: int, chunk_rows: int) -> None:
        """`chunk_rows` is a prompt's share of a batch that other stages or streams are waiting on."""
        self._capacity, self._stages, self._chunk_rows = capacity, stages, chunk_rows
        self._waiting = deque[Generation]()
        self._seats: list[Seat] = []  # oldest first
        self._edits: list[CacheEdit] = []

    @property
    def is_idle(self) -> bool:
        return not self._waiting and not self._seats

    def submit(self, generation: Generation) -> Event:
        if len(self._waiting) >= MAX_WAITING:
            return generation.ticket, Failure(Fault.BUSY, f"{MAX_WAITING} requests are already waiting for this model.")
        self._waiting.append(generation)
        return generation.ticket, Accepted(generation.prompt_length)

    def cancel(self, ticket: Ticket) -> None:
        self._waiting = deque(generation for generation in self._waiting if generation.ticket != ticket)
        for seat in [seat for seat in self._seats if seat.generation.ticket == ticket]:
            self._release(seat)

    def choose(self) -> Batch | None:
        """The next batch, which need not wait for the results of earlier ones."""
        self._make_room()
        self._admit()
        decoding = [seat for seat in self._seats if seat.is_decoding]
        # One group of streams for each stage keeps them all busy.
        group = -(-len(decoding) // self._stages)
        chosen = [(seat, 1) for seat in decoding if seat.unsent][:group]
        room = self._capacity.batch_rows - len(chosen)
        if decoding or self._stages > 1:
            room = min(room, self._chunk_rows)
        for seat in self._seats:
            if room and seat.unsent and not seat.is_decoding:
                chosen.append((seat, min(room, seat.unsent)))
                room -= chosen[-1][1]
        return self._batch(chosen) if chosen else None

    def rest(self) -> Batch:
        """An empty batch that carries the last cache edits."""
        return self._batch([])

    def record(self, batch: Batch, logits: NDArray[np.float32]) -> list[Event]:
        events: list[Event] = []
        row = 0
        for seat, span in zip(batch.seats, batch.step.spans, strict=True):
            generation = seat.generation
            row += span.outputs
            if not seat.is_held:
                continue
            if span.outputs:
                events += [(generation.ticket, event) for event in generation.advance(logits[row - 1])]
                if generation.is_over:
                    self._release(seat)
            elif span.position + span.rows < generation.prompt_length:
                events.append((generation.ticket, PromptProgress(span.position + span.rows, generation.prompt_length)))
        return events

    def _batch(self, chosen: list[tuple[Seat, int]]) -> Batch:
        spans, tokens = [], []
        for seat, rows in chosen:
            seat.generation.mark_started()
            spans.append(Span(seat.sequence, seat.sent, rows, outputs=int(rows == seat.unsent)))
            tokens += seat.generation.tokens[seat.sent : seat.sent + rows]
            seat.sent += rows
        edits, self._edits = self._edits, []
        return Batch(Step(edits, spans), tokens, [seat for seat, _ in chosen])

    def _make_room(self) -> None:
        while sum(len(seat.generation.tokens) for seat in self._seats) > self._capacity.context:
            newest = self._seats[-1]
            self._release(newest)
            self._waiting.appendleft(newest.generation)  # it will read its reply so far as part of its prompt

    def _admit(self) -> None:
        while self._waiting and len(self._seats) < self._capacity.sequences:
            if sum(_claim(seat.generation) for seat in self._seats) + _claim(self._waiting[0]) > self._capacity.context:
                return
            sequence = min(set(range(self._capacity.sequences)) - {seat.sequence for seat in self._seats})
            self._seats.append(Seat(self._waiting.popleft(), sequence))

    def _release(self, seat: Seat) -> None:
        """Safe while its rows are in flight: every stage applies the edit after them, and before any new tenant's."""
        seat.is_held = False
        self._seats.remove(seat)
        self._edits.append(Truncate(seat.sequence, 0))
