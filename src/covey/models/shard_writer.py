"""Streams tensors into a shard's files, a few bounded chunks at a time."""

import hashlib
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np
from msgspec import Struct

from covey.errors import bad_model
from covey.models.checkpoint import Checkpoint
from covey.models.ggml_types import F32
from covey.models.gguf_format import lay_out
from covey.models.pieces import COLUMNS, FilePlan, Piece
from covey.units import MIB

CHUNK_BYTES = 8 * MIB  # as read from the source
CHUNKS_AT_ONCE = 4

# Called with the source bytes done and their total.
Progress = Callable[[int, int], None]


class StoredPiece(Struct, frozen=True):
    name: str  # in the whole model
    file: str
    offset: int
    size: int
    sha256: str


Held = Mapping[str, tuple[Path, StoredPiece]]


def _read_ahead(jobs: Iterable[Callable[[], bytes]]) -> Iterator[bytes]:
    """Results in order. Unlike `Executor.map`, it does not run ahead of a slow disk."""
    with ThreadPoolExecutor(CHUNKS_AT_ONCE) as pool:
        running: deque[Future[bytes]] = deque()
        for job in jobs:
            running.append(pool.submit(job))
            if len(running) > CHUNKS_AT_ONCE:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()


class ShardWriter:
    """Takes each tensor from another shard on this disk if one has it intact, and else from the checkpoint."""

    def __init__(self, checkpoint: Checkpoint, held: Held, progress: Progress) -> None:
        self._checkpoint, self._held, self._progress = checkpoint, held, progress
        self._done = 0.0
        self._total = 0

    def write(self, folder: Path, plans: Mapping[str, FilePlan]) -> list[StoredPiece]:
        self._total = sum(self._cost(piece) for plan in plans.values() for piece in plan.pieces.values())
        return [stored for name, plan in plans.items() for stored in self._write_file(folder / name, plan)]

    def _write_file(self, path: Path, plan: FilePlan) -> list[StoredPiece]:
        layout = lay_out(plan.metadata, {name: piece.tensor for name, piece in plan.pieces.items()})
        pieces = {layout.offsets[name]: piece for name, piece in plan.pieces.items() if piece.source}
        with path.open("wb") as file:
            file.write(layout.header)
            file.truncate(layout.size)
            digests = {offset: self._copy_held(file, offset, piece) for offset, piece in pieces.items()}
            missing = {offset: piece for offset, piece in pieces.items() if not digests[offset]}
            chunks = _read_ahead(job for piece in missing.values() for job in self._chunk_jobs(piece))
            for offset, piece in missing.items():
                digests[offset] = self._write_piece(file, offset, piece, chunks)
            file.flush()
            os.fsync(file.fileno())
        return [
            StoredPiece(piece.identity, path.name, offset, piece.tensor.size, digests[offset])
            for offset, piece in pieces.items()
        ]

    def _cost(self, piece: Piece) -> int:
        rows = sum(end - start for start, end in piece.row_ranges())
        return self._checkpoint.source_bytes(piece.source) * rows // piece.whole.rows if piece.source else 0

    def _write_piece(self, file: BinaryIO, offset: int, piece: Piece, chunks: Iterator[bytes]) -> str:
        digest, left = hashlib.sha256(), piece.tensor.size
        file.seek(offset)
        cost_per_byte = self._cost(piece) / left
        while left:
            chunk = next(chunks)
            file.write(chunk)
            digest.update(chunk)
            left -= len(chunk)
            self._done += cost_per_byte * len(chunk)
            self._progress(round(self._done), self._total)
        return digest.hexdigest()

    def _copy_held(self, file: BinaryIO, offset: int, piece: Piece) -> str:
        """The digest of the copy, or nothing if there was no sound one."""
        folder, held = self._held.get(piece.identity, (None, None))
        if folder is None or held is None or held.size != piece.tensor.size:
            return ""
        done_before = self._done
        with (folder / held.file).open("rb") as other:
            other.seek(held.offset)
            chunks = (other.read(min(CHUNK_BYTES, held.size - at)) for at in range(0, held.size, CHUNK_BYTES))
            if self._write_piece(file, offset, piece, chunks) == held.sha256:
                return held.sha256
        self._done = done_before
        return ""

    def _chunk_jobs(self, piece: Piece) -> Iterator[Callable[[], bytes]]:
        step = max(1, piece.tensor.rows * CHUNK_BYTES // max(1, self._cost(piece)))
        for first, end in piece.row_ranges():
            for start in range(first, end, step):
                yield partial(self._read_chunk, piece, start, min(end, start + step))

    def _read_chunk(self, piece: Piece, start: int, stop: int) -> bytes:
        assert piece.source
        data = self._checkpoint.read_rows(piece.source, start, stop)
        if piece.cut and piece.cut.axis == COLUMNS:
            block = piece.whole.type
            blocks = np.frombuffer(data, np.uint8).reshape(stop - start, -1, block.block_bytes)
            kept = [blocks[:, low // block.block_values : high // block.block_values] for low, high in piece.cut.ranges]
            data = np.concatenate(kept, axis=1).tobytes()
        if piece.scale == 1:
            return data
        if piece.tensor.type != F32:
            raise bad_model(f"{piece.source} must be F32 for this model to be split.")
        return (np.frombuffer(data, np.float32) * np.float32(piece.scale)).tobytes()
