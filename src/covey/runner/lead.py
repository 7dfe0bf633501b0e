"""The lead's loop: choose, compute, record."""

import queue
import threading
from collections import deque
from collections.abc import Callable
from typing import NoReturn

import numpy as np

from covey.chat.prompt import PromptBuilder
from covey.chat.tokenizer import Tokenizer
from covey.cluster.instances import Instance
from covey.cluster.reports import RunnerReady, RunnerRunning
from covey.engines.stage import Stage
from covey.errors import CoveyError, Failure, Fault
from covey.runner.channel import Channel
from covey.runner.follower import rows_of
from covey.runner.generation import Generation
from covey.runner.links import Frame
from covey.runner.protocol import Cancel, Events, Submit
from covey.runner.scheduler import Batch, Scheduler
from covey.runner.steps import apply_edits

Inbox = queue.SimpleQueue[Frame | Generation | Cancel]
# The fewest prompt rows that each kind of processor computes at nearly its full rate.
_CPU_CHUNK_ROWS, _GPU_CHUNK_ROWS = 32, 256


def _take_requests(channel: Channel, inbox: Inbox, tokenizer: Tokenizer, prompts: PromptBuilder, context: int) -> None:
    """On a thread of its own, so that tokenising a long prompt holds up no stream."""
    while True:
        match channel.commands.get():
            case Submit(ticket, request):
                try:
                    inbox.put(Generation(ticket, request, prompts.build(request), tokenizer, context))
                except CoveyError as error:
                    channel.send(Events([(ticket, error.failure)]))
                except Exception as error:
                    channel.send(Events([(ticket, Failure(Fault.INTERNAL, f"Cannot read the prompt: {error!r}"))]))
            case Cancel() as cancel:
                inbox.put(cancel)


class Lead:
    def __init__(
        self,
        instance: Instance,
        stage: Stage,
        tokenizer: Tokenizer,
        channel: Channel,
        inbox: Inbox,
        to_first_stage: Callable[[Frame], None],
    ) -> None:
        """Each frame sent to the first stage comes back through `inbox`, as input for this one."""
        self._stage, self._channel, self._inbox, self._to_first_stage = stage, channel, inbox, to_first_stage
        stages, context = len(instance.assignments), instance.capacity.context
        self._is_first = stages == 1
        # One spare batch covers the time that the others spend on the network.
        self._depth = 1 if stages == 1 else stages + 1
        on_gpus = any(each.allocation.offload.gpu_layers for each in instance.assignments)
        self._scheduler = Scheduler(instance.capacity, stages, _GPU_CHUNK_ROWS if on_gpus else _CPU_CHUNK_ROWS)
        self._in_flight = deque[Batch]()
        self._arrived = deque[Frame]()
        self._is_resting = True
        arguments = (channel, inbox, tokenizer, PromptBuilder(tokenizer, context), context)
        threading.Thread(target=_take_requests, args=arguments, daemon=True).start()

    def run(self) -> NoReturn:
        while True:
            while not self._inbox.empty():
                self._receive()
            self._fill_pipeline()
            if self._arrived:
                self._compute(self._in_flight.popleft(), self._arrived.popleft())
            else:
                self._receive()

    def _receive(self) -> None:
        match self._inbox.get():
            case Frame() as frame:
                self._arrived.append(frame)
            case Generation() as generation:
                self._channel.send(Events([self._scheduler.submit(generation)]))
            case Cancel(ticket):
                self._scheduler.cancel(ticket)

    def _fill_pipeline(self) -> None:
        while len(self._in_flight) < self._depth and (batch := self._scheduler.choose()):
            self._is_resting = False
            self._channel.report(RunnerRunning())
            self._send(batch)
        if self._scheduler.is_idle and not self._is_resting:
            self._is_resting = True
            self._send(self._scheduler.rest())

    def _send(self, batch: Batch) -> None:
        self._in_flight.append(batch)
        self._to_first_stage(Frame(batch.step, np.array(batch.tokens, np.int32).tobytes()))

    def _compute(self, batch: Batch, frame: Frame) -> None:
        if frame.step.spans != batch.step.spans:
            raise CoveyError("A batch was lost between two stages.", Fault.UNAVAILABLE)
        apply_edits(self._stage, batch.step.edits)
        if batch.step.spans:
            logits = self._stage.run(batch.step.spans, rows_of(frame, self._is_first))
            if events := self._scheduler.record(batch, logits):
                self._channel.send(Events(events))
        elif self._is_resting:
            self._channel.report(RunnerReady())
