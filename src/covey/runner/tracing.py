"""Where one request's time goes. Machines share no clock, so other ranks report only durations."""

import time
from collections.abc import Sequence

from covey.chat.reply import Trace

MAX_SLICES = 128
# The start and the end of a step on the lead's clock, and then for each rank: seconds queued, computing and sending.
Timing = Sequence[float]


def _merge(timings: Sequence[Timing]) -> Timing:
    starts, ends, *spent = zip(*timings, strict=True)
    return starts[0], ends[-1], *map(sum, spent)


class Tracer:
    """A long request has its steps added up in pairs, again and again, so its trace stays the same size."""

    def __init__(self) -> None:
        self._born = time.perf_counter()
        self._slices: list[Timing] = []
        self._pending: list[Timing] = []
        self._stride = 1

    def add(self, timing: Timing) -> None:
        self._pending.append(timing)
        if len(self._pending) == self._stride:
            self._slices.append(_merge(self._pending))
            self._pending.clear()
            if len(self._slices) == MAX_SLICES:
                self._slices = [_merge(self._slices[at : at + 2]) for at in range(0, MAX_SLICES, 2)]
                self._stride *= 2

    def finish(self) -> Trace:
        def microseconds(timing: Timing) -> list[int]:
            return [round(1e6 * each) for each in (timing[0] - self._born, timing[1] - self._born, *timing[2:])]

        return list(map(microseconds, [*self._slices, *([_merge(self._pending)] if self._pending else [])]))
