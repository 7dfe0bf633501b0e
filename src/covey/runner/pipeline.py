"""A pipeline's frames, and the loop of every stage but the last."""

import os
import queue
import select
import time
from collections.abc import Callable
from typing import NoReturn, TypeVar

import msgspec
import numpy as np
from msgspec import Struct

from covey.engines.stage import Rows
from covey.runner.channel import Channel
from covey.runner.steps import Step, Stepper

_SPIN_SECONDS = 0.003
_Item = TypeVar("_Item")


class Frame(Struct, frozen=True, array_like=True):
    step: Step
    rows: bytes
    are_tokens: bool = False  # otherwise hidden states

    def array(self) -> Rows:
        if self.are_tokens or not self.rows:
            return np.frombuffer(self.rows, np.int32)
        return np.frombuffer(self.rows, np.float32).reshape(sum(span.rows for span in self.step.spans), -1)


decode_frame = msgspec.msgpack.Decoder(Frame).decode


def take(inbox: queue.SimpleQueue[_Item]) -> _Item:
    """Stays awake for a moment first: on a fast model the next frame comes sooner than a sleeping core wakes."""
    until = time.perf_counter() + _SPIN_SECONDS
    while inbox.empty() and time.perf_counter() < until:
        select.poll().poll(0)  # lets go of the GIL, which sched_yield does not
        os.sched_yield()
    return inbox.get()


def follow(
    stepper: Stepper, inbox: queue.SimpleQueue[Frame], onward: Callable[[Frame], None], channel: Channel
) -> NoReturn:
    while True:
        frame = take(inbox)
        channel.report_busy(bool(frame.step.spans))
        onward(Frame(frame.step, stepper.run(frame.step, frame.array()).tobytes()))
