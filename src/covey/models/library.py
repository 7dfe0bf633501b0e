"""The models in this node's `--models-dir` folders."""

import contextlib
import hashlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from covey.errors import CoveyError, Fault
from covey.models.files import LocalFiles
from covey.models.hf_import import VOCABULARY_FILES
from covey.models.source import gguf_stem


def _visible(folder: Path) -> list[Path]:
    """Nothing for a folder that is gone or closed to us, such as an unmounted share or lost+found."""
    try:
        return sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except OSError:
        return []


def _is_weights(name: str) -> bool:
    return name.endswith(".safetensors") or gguf_stem(name) is not None


def _model_files(entry: Path) -> dict[str, Path]:
    if os.path.isdir(entry):  # noqa: PTH112 (Path.is_dir raises where permission is denied)
        # Large GGUF repositories keep each quantisation in a folder of its own.
        found = [file for path in _visible(entry) for file in (path, *_visible(path))]
        paths = {path.relative_to(entry).as_posix(): path for path in found}
    else:
        stem = gguf_stem(entry.name)
        real = entry.resolve() if gguf_stem(entry.resolve().name) else entry
        siblings = _visible(real.parent) if stem and real.stem != gguf_stem(real.name) else [real]
        paths = {path.name: path for path in siblings if gguf_stem(path.name) == gguf_stem(real.name)}
    wanted = (*VOCABULARY_FILES, "model.safetensors.index.json")
    files = {name: path for name, path in paths.items() if (_is_weights(name) or name in wanted) and path.is_file()}
    return files if any(map(_is_weights, files)) else {}


class Library:
    def __init__(self, folders: Sequence[Path]) -> None:
        self._folders = folders

    def _entries(self) -> Iterator[tuple[str, Path]]:
        for folder in self._folders:
            for entry in _visible(folder):
                if (name := gguf_stem(entry.name)) is None or "mmproj" not in name.lower():
                    yield name or entry.name, entry

    def models(self) -> dict[str, LocalFiles]:
        found: dict[str, LocalFiles] = {}
        for name, entry in self._entries():
            if name not in found and (paths := _model_files(entry)):
                found[name] = LocalFiles(paths)
        return found

    def find(self, wanted: str) -> LocalFiles | None:
        for name, entry in self._entries():
            if name == wanted and (paths := _model_files(entry)):
                return LocalFiles(paths)
        return None


def link_model(path: Path, folder: Path) -> str:
    """Make a file or folder known to the node whose links live in `folder`, and give its local name."""
    target = path.absolute()
    if not _model_files(target):
        raise CoveyError(f"{path} is neither a .gguf file nor a folder that holds a model.", Fault.MODEL_NOT_FOUND)
    stem, suffix = (gguf_stem(target.name), ".gguf") if target.is_file() else (target.resolve().name, "")
    readable = str(stem).replace(":", "-").lstrip(".")
    # The digest keeps apart two files of one name, and a path from a model of that name in a --models-dir.
    name = f"{readable}-{hashlib.sha256(os.fsencode(target.resolve())).hexdigest()[:6]}"
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(FileExistsError):
        (folder / f"{name}{suffix}").symlink_to(target)
    return name
