"""How much work one instance takes on. Every stage is built to the same figures, so none refuses what another took."""

from typing import Literal

from msgspec import Struct

KvType = Literal["f16", "q8_0"]
MAX_SEQUENCES = 64


class Capacity(Struct, frozen=True):
    context: int  # KV cells, shared by all requests
    sequences: int = 8
    kv_type: KvType = "f16"
    batch_rows: int = 512

    @property
    def outputs(self) -> int:
        """The most rows of logits in one batch."""
        return self.sequences
