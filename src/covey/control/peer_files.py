"""Lends the models in this node's folders to other nodes, by byte range."""

from collections.abc import Sequence

from msgspec import Struct

from covey.cluster.instances import NodeId
from covey.errors import CoveyError, Fault, bad_model
from covey.mesh.session import Mesh
from covey.mesh.topics import Service
from covey.models.files import LocalFiles
from covey.models.library import Library
from covey.units import MIB

_READ_BYTES = 8 * MIB


class _Listing(Struct, frozen=True):
    sizes: dict[str, int]
    stamp: str


class _Read(Struct, frozen=True):
    model: str
    stamp: str
    file: str
    start: int
    length: int


_LIST = Service("list-files", str, _Listing)
_READ = Service("read-file", _Read, bytes)


def lend_library(mesh: Mesh, node_id: NodeId, library: Library) -> None:
    def find(model: str) -> LocalFiles:
        if (files := library.find(model)) is None:
            raise CoveyError(f"The files of local/{model} are gone.", Fault.MODEL_NOT_FOUND)
        return files

    def list_files(model: str) -> _Listing:
        files = find(model)
        return _Listing({name: files.size(name) for name in files.names}, files.stamp())

    def read(wanted: _Read) -> bytes:
        files = find(wanted.model)
        if files.stamp() != wanted.stamp:
            raise bad_model(f"The files of local/{wanted.model} changed while they were being read. Try again.")
        return files.read(wanted.file, wanted.start, min(wanted.length, _READ_BYTES))

    mesh.serve(_LIST, node_id, list_files)
    mesh.serve(_READ, node_id, read)


class PeerFiles:
    def __init__(self, mesh: Mesh, holder: NodeId, model: str) -> None:
        self._mesh, self._holder, self._model = mesh, holder, model
        self._listing = mesh.ask(_LIST, holder, model, timeout=10)

    @property
    def names(self) -> Sequence[str]:
        return sorted(self._listing.sizes)

    def size(self, name: str) -> int:
        return self._listing.sizes[name]

    def read(self, name: str, start: int, length: int) -> bytes:
        end = start + length
        reads = (_Read(self._model, self.stamp(), name, at, end - at) for at in range(start, end, _READ_BYTES))
        return b"".join(self._mesh.ask(_READ, self._holder, wanted) for wanted in reads)

    def stamp(self) -> str:
        return self._listing.stamp
