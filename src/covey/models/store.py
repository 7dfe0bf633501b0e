"""The shards on this node's disk. Their files are the only copy; each folder's index says what is in them."""

import errno
import os
import shutil
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

import msgspec
from filelock import FileLock, Timeout

from covey.errors import CoveyError, Fault
from covey.models.card import ModelCard
from covey.models.checkpoint import Checkpoint
from covey.models.shard import Shard
from covey.models.shard_writer import Held, Progress, ShardWriter, StoredPiece
from covey.models.slicing import plan_shard
from covey.units import format_size

FORMAT = 1
_INDEX = "index.json"


class _Format(msgspec.Struct):
    format: int


class _Index(_Format):
    card: ModelCard
    files: dict[str, int]  # name to size
    tensors: list[StoredPiece]


def _read_index(folder: Path) -> _Index | None:
    """None unless the folder holds a finished shard whose files still have their sizes."""
    try:
        data = (folder / _INDEX).read_bytes()
        if (found := msgspec.json.decode(data, type=_Format).format) > FORMAT:
            raise CoveyError(f"{folder} has store format {found}, from a newer covey. Upgrade covey on this machine.")
        index = msgspec.json.decode(data, type=_Index)
        return index if all((folder / name).stat().st_size == size for name, size in index.files.items()) else None
    except (OSError, msgspec.DecodeError):
        return None


def _locked(path: Path, progress: Progress) -> AbstractContextManager[object]:
    """Nodes on one machine may share a store."""
    while True:
        try:
            return FileLock(path).acquire(timeout=0.5)
        except Timeout:
            progress(0, 0)


def _write_durably(path: Path, data: bytes) -> None:
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


class Store:
    def __init__(self, root: Path) -> None:
        self.root = root

    def cards(self) -> list[ModelCard]:
        """Those of the stored shards' models, the newest first."""
        paths = sorted(self.root.glob(f"*/[!.]*/{_INDEX}"), key=lambda path: -path.stat().st_mtime)
        return [index.card for path in paths if (index := _read_index(path.parent))]

    def ensure(
        self, card: ModelCard, shard: Shard, open_checkpoint: Callable[[], Checkpoint], progress: Progress
    ) -> Path:
        """The folder of a shard, built first if need be. `progress` may raise to abandon the work."""
        folder = self.root / card.source.key / shard.name
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            with _locked(folder.with_name(f".{shard.name}.lock"), progress):
                if _read_index(folder) is None:
                    self._build(folder, card, shard, open_checkpoint(), progress)
        except OSError as error:
            cause = "there is not enough disk space" if error.errno == errno.ENOSPC else error.strerror
            raise CoveyError(f"Cannot write the model's shard to {self.root}: {cause}.", Fault.UNAVAILABLE) from error
        return folder

    def _build(self, folder: Path, card: ModelCard, shard: Shard, checkpoint: Checkpoint, progress: Progress) -> None:
        # Only a finished folder gets the name that `ensure` looks for.
        scratch = folder.with_name(f".{shard.name}.partial")
        for stale in (folder, scratch):
            shutil.rmtree(stale, ignore_errors=True)
        plans = plan_shard(checkpoint, shard)
        needed = sum(piece.tensor.size for plan in plans.values() for piece in plan.pieces.values())
        if needed > (free := shutil.disk_usage(folder.parent).free):
            raise CoveyError(
                f"Not enough disk space in {self.root}: the shard needs {format_size(needed)}, "
                f"and {format_size(free)} is free.",
                Fault.UNAVAILABLE,
            )
        scratch.mkdir()
        try:
            tensors = ShardWriter(checkpoint, self._held(folder.parent), progress).write(scratch, plans)
            for name, data in checkpoint.vocabulary_files().items() if shard.is_lead else ():
                _write_durably(scratch / name, data)
            sizes = {path.name: path.stat().st_size for path in scratch.iterdir()}
            _write_durably(scratch / _INDEX, msgspec.json.encode(_Index(FORMAT, card, sizes, tensors)))
            scratch.rename(folder)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)

    @staticmethod
    def _held(model_folder: Path) -> Held:
        indexes = {folder: _read_index(folder) for folder in model_folder.glob("[!.]*")}
        return {piece.name: (folder, piece) for folder, index in indexes.items() if index for piece in index.tensors}
