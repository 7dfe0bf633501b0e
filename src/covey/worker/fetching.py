"""Gets a shard's weights onto this node's disk."""

import asyncio
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from covey.cluster.reports import Download
from covey.control.finder import ModelFinder
from covey.control.view import on_loop
from covey.models.card import ModelCard
from covey.models.shard import Shard
from covey.models.slicing import WEIGHTS_FILE
from covey.models.store import Store

_PROGRESS_SECONDS = 0.25


class Weights(NamedTuple):
    paths: list[Path]
    in_place: bool


class _Abandoned(Exception): ...


class Fetcher:
    def __init__(self, finder: ModelFinder, store: Store) -> None:
        self._finder, self._store = finder, store

    async def fetch(self, card: ModelCard, shard: Shard, report: Callable[[Download], None]) -> Weights:
        abandoned = threading.Event()
        try:
            return await asyncio.to_thread(self._fetch, card, shard, on_loop(report), abandoned)
        finally:
            abandoned.set()

    def _fetch(
        self, card: ModelCard, shard: Shard, report: Callable[[Download], None], abandoned: threading.Event
    ) -> Weights:
        if shard.is_whole and (paths := self._finder.usable_in_place(card.source)):
            report(Download(card.stored_bytes, card.stored_bytes, folder=str(paths[0].parent), in_place=True))
            return Weights(paths, in_place=True)

        started, last = time.monotonic(), Download()

        def progress(done: int, total: int) -> None:
            nonlocal last
            if abandoned.is_set():
                raise _Abandoned
            if (seconds := time.monotonic() - started) > last.seconds + _PROGRESS_SECONDS:
                report(last := Download(done, total, seconds))

        folder = self._store.ensure(card, shard, lambda: self._finder.checkpoint(card.source), progress)
        size = sum(path.stat().st_size for path in folder.iterdir())
        report(Download(size, size, time.monotonic() - started, str(folder)))
        return Weights([folder / WEIGHTS_FILE], in_place=False)
