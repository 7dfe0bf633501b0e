"""The unit of work that passes through every stage, in the order in which the lead chose it."""

from collections.abc import Sequence

from msgspec import Struct

from covey.engines.stage import Span, Stage


class Truncate(Struct, frozen=True, tag=True, array_like=True):
    sequence: int
    length: int


CacheEdit = Truncate


class Step(Struct, frozen=True, array_like=True):
    """A step without spans means that the instance is now idle."""

    edits: Sequence[CacheEdit]  # applied first
    spans: Sequence[Span]


def apply_edits(stage: Stage, edits: Sequence[CacheEdit]) -> None:
    for edit in edits:
        stage.truncate(edit.sequence, edit.length)
