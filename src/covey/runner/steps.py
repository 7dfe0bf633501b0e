"""The unit of work that passes through every stage, in the order in which the lead chose it."""

import math
from collections.abc import Sequence

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from covey.engines.stage import PictureRows, Rows, Span, Stage


class _Edit(Struct, frozen=True, tag=True, array_like=True):
    sequence: int


class Truncate(_Edit, frozen=True):
    length: int


class Copy(_Edit, frozen=True):
    source: int
    length: int


class Save(_Edit, frozen=True):
    snapshot: int


class Restore(_Edit, frozen=True):
    snapshot: int


CacheEdit = Truncate | Copy | Save | Restore


class Step(Struct, frozen=True, array_like=True):
    """A step without spans means that the instance is now idle."""

    edits: Sequence[CacheEdit]  # applied first
    spans: Sequence[Span]
    margin: float = math.inf  # logits further than this below their row's top cannot be sampled
    picture: PictureRows | None = None


class Stepper:
    """Runs steps on one stage, and keeps that stage's snapshots."""

    def __init__(self, stage: Stage) -> None:
        self._stage = stage
        self._snapshots: dict[int, bytes] = {}

    def run(self, step: Step, rows: Rows) -> NDArray[np.float32]:
        for edit in step.edits:
            match edit:
                case Truncate(sequence, length):
                    self._stage.truncate(sequence, length)
                case Copy(sequence, source, length):
                    self._stage.copy(source, sequence, length)
                case Save(sequence, snapshot):
                    self._snapshots[snapshot] = self._stage.save(sequence)
                case Restore(sequence, snapshot):
                    self._stage.restore(sequence, self._snapshots[snapshot])
        return self._stage.run(step.spans, rows, step.picture) if step.spans else np.empty((0, 0), np.float32)
