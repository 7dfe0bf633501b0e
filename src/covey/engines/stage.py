"""What an engine must do for one shard. Scheduling, sampling and transport know nothing more of it."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

# Token ids (int32, one a row) for the first stage; hidden states (float32, [rows, width]) for the others.
Rows = NDArray[Any]


class Span(Struct, frozen=True, array_like=True):
    """Consecutive rows of a batch, all of one sequence. A batch has at most one span for each sequence."""

    sequence: int
    position: int
    rows: int
    outputs: int  # how many of its last rows need logits


class Stage(Protocol):
    def run(self, spans: Sequence[Span], rows: Rows) -> NDArray[np.float32]:
        """Hidden states for every row or, on the lead, logits for the output rows.

        The result belongs to the stage. The caller may change it, and must be done with it before the next call.
        """

    def truncate(self, sequence: int, length: int) -> None:
        """Forget all but a sequence's first `length` tokens."""

    def warm_up(self) -> None: ...

    def close(self) -> None: ...
