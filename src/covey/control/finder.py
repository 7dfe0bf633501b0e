"""Finds a model on the Hub, on this node or on another. Every method blocks, so callers use a thread."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from covey.cluster.instances import NodeId
from covey.control.peer_files import PeerFiles, lend_library
from covey.engines.llamacpp.ggml import quantize
from covey.errors import CoveyError, Fault, bad_model
from covey.mesh.session import Mesh
from covey.mesh.topics import Service
from covey.models.card import ModelCard, describe
from covey.models.checkpoint import Checkpoint
from covey.models.files import Files, LocalFiles, fingerprint
from covey.models.hub import HubFiles
from covey.models.ids import LOCAL, ModelId, parse_model_id
from covey.models.library import Library
from covey.models.source import HubOrigin, LocalOrigin, Selection, Source, open_checkpoint, select_files
from covey.models.store import Store

_HOLDINGS = Service[None, list[ModelCard]]("holdings", None, list[ModelCard])


def _card(model_id: str, files: Files, source: Source) -> ModelCard:
    return describe(model_id, source, open_checkpoint(files, source.selection, quantize))


def _fingerprint(files: Files, selection: Selection) -> str:
    return fingerprint(files, selection.files_read(files))


class ModelFinder:
    def __init__(self, mesh: Mesh, node_id: NodeId, library: Library, store: Store, offline: bool) -> None:
        self._mesh, self._node_id, self._library, self._store, self._offline = mesh, node_id, library, store, offline
        self._own_cards: dict[tuple[str, str], ModelCard] = {}  # by name and stamp
        lend_library(mesh, node_id, library)
        mesh.serve(_HOLDINGS, node_id, lambda _: self._own_holdings())

    def card(self, model_id: str, nodes: Sequence[NodeId]) -> ModelCard:
        model = parse_model_id(model_id)
        if model.local_name is not None:
            return self._local_card(model_id, model, *self._find_holder(model.local_name, nodes))
        try:
            files = self._hub_files(model.name)
        except CoveyError as error:
            if error.fault == Fault.UNAVAILABLE or self._offline:
                for card in self.holdings(nodes):
                    if card.answers_to(model):
                        return replace(card, model_id=model_id)
            raise
        return _card(model_id, files, Source(HubOrigin(model.name, files.revision), select_files(model, files)))

    def holdings(self, nodes: Sequence[NodeId]) -> list[ModelCard]:
        """The models in these nodes' folders, and the Hub models of which they store a shard."""
        cards = []
        for node in nodes:
            with contextlib.suppress(CoveyError):
                cards += self._mesh.ask(_HOLDINGS, node, None, timeout=10)
        return cards

    def checkpoint(self, source: Source) -> Checkpoint:
        origin = source.origin
        files: Files | None
        if isinstance(origin, HubOrigin):
            files = self._hub_files(origin.repo, origin.revision)
        elif (files := self._own_copy(source)) is None:
            files = PeerFiles(self._mesh, NodeId(origin.holder), origin.name)
            if files.stamp() != origin.stamp:
                raise bad_model(f"The files of local/{origin.name} have changed. Load it again.")
        return open_checkpoint(files, source.selection, quantize)

    def usable_in_place(self, source: Source) -> list[Path] | None:
        """The user's own GGUF files of this model, if they are on this node."""
        files = None if source.selection.import_type else self._own_copy(source)
        return [files.paths[part] for part in source.selection.parts] if files else None

    def _own_copy(self, source: Source) -> LocalFiles | None:
        origin = source.origin
        if not isinstance(origin, LocalOrigin) or (files := self._library.find(origin.name)) is None:
            return None
        is_complete = set(source.selection.parts) <= set(files.names)
        return files if is_complete and _fingerprint(files, source.selection) == origin.fingerprint else None

    def _hub_files(self, repo: str, revision: str | None = None) -> HubFiles:
        if self._offline:
            raise CoveyError(f"{repo} is not stored here, and this node is --offline.", Fault.MODEL_NOT_FOUND)
        return HubFiles(repo, revision)

    def _find_holder(self, name: str, nodes: Sequence[NodeId]) -> tuple[NodeId, LocalFiles | PeerFiles]:
        # In one order on every node, so that all of them name the same source.
        for node in sorted(nodes):
            with contextlib.suppress(CoveyError):
                files = self._library.find(name) if node == self._node_id else PeerFiles(self._mesh, node, name)
                if files:
                    return node, files
        raise CoveyError(
            f"Model local/{name} was not found: no node has {name}.gguf or a folder {name} in a --models-dir.",
            Fault.MODEL_NOT_FOUND,
        )

    @staticmethod
    def _local_card(model_id: str, model: ModelId, holder: NodeId, files: LocalFiles | PeerFiles) -> ModelCard:
        selection = select_files(model, files)
        origin = LocalOrigin(model.name.removeprefix(LOCAL), holder, _fingerprint(files, selection), files.stamp())
        return _card(model_id, files, Source(origin, selection))

    def _own_holdings(self) -> list[ModelCard]:
        cards = {}
        for name, files in self._library.models().items():
            with contextlib.suppress(CoveyError, OSError):  # a damaged model explains itself when it is asked for
                key, model = (name, files.stamp()), ModelId(LOCAL + name, None)
                cards[key] = self._own_cards.get(key) or self._local_card(model.name, model, self._node_id, files)
        self._own_cards = cards
        return [*cards.values(), *(card for card in self._store.cards() if isinstance(card.source.origin, HubOrigin))]
