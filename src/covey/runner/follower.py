"""The loop of every runner but the lead."""

import queue
from collections.abc import Callable
from typing import NoReturn

import numpy as np

from covey.cluster.reports import RunnerReady, RunnerRunning
from covey.engines.stage import Rows, Stage
from covey.runner.channel import Channel
from covey.runner.links import Frame
from covey.runner.steps import apply_edits


def rows_of(frame: Frame, are_tokens: bool) -> Rows:
    if are_tokens:
        return np.frombuffer(frame.rows, np.int32)
    return np.frombuffer(frame.rows, np.float32).reshape(sum(span.rows for span in frame.step.spans), -1)


def follow(
    stage: Stage, is_first: bool, inbox: queue.SimpleQueue[Frame], onward: Callable[[Frame], None], channel: Channel
) -> NoReturn:
    while True:
        frame = inbox.get()
        step = frame.step
        channel.report(RunnerRunning() if step.spans else RunnerReady())
        apply_edits(stage, step.edits)
        hidden = stage.run(step.spans, rows_of(frame, is_first)).tobytes() if step.spans else b""
        onward(Frame(step, hidden))
