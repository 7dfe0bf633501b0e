"""What covey puts in the place of modules, so that mlx-lm's own forward pass runs one shard on a ragged batch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx
from mlx_lm.models.base import create_attention_mask
from mlx_lm.models.cache import ArraysCache

_LAYER_FLAGS = ("is_linear", "use_sliding", "layer_type")  # which some models read from every layer


@dataclass
class Pass:
    """The batch that is going through. All its rows are one long sequence, except to attention."""

    rows: Sequence[slice] = ()  # of each span
    caches: Sequence[dict[int, Any]] = ()  # of each span, by layer
    given: mx.array | None = None  # hidden states, in place of tokens
    masks: dict[tuple[int, type], Any] = field(default_factory=dict)


class Attention:
    """Runs the real one for each span, on that sequence's cache."""

    def __init__(self, inner: Any, layer: int, cache_layer: int, is_latent: bool, batch: Pass) -> None:
        self._inner, self._layer, self._cache_layer, self._is_latent, self._batch = (
            inner,
            layer,
            cache_layer,
            is_latent,
            batch,
        )

    def _attend(self, span: int, rows: mx.array, shared: dict[str, Any]) -> Any:
        caches, masks = self._batch.caches[span], self._batch.masks
        cache = caches[self._cache_layer]
        # The first layer of a kind makes the mask, before any cache of that kind has grown.
        if (key := (span, type(cache))) not in masks:
            window = getattr(cache, "max_size", None)
            masks[key] = (
                None if isinstance(cache, ArraysCache) else create_attention_mask(rows, cache, window, self._is_latent)
            )
        return self._inner(
            rows, masks[key], caches.get(self._layer), **{name: each and each[span] for name, each in shared.items()}
        )

    def __call__(self, x: mx.array, mask: object = None, cache: object = None, **shared: Any) -> Any:
        results = [self._attend(span, x[:, rows], shared) for span, rows in enumerate(self._batch.rows)]
        if not isinstance(results[0], tuple):
            return mx.concatenate(results, axis=1)
        outputs, *for_later_layers = zip(*results, strict=True)  # as Gemma 4 has
        return mx.concatenate(list(outputs), axis=1), *for_later_layers


class ForeignLayer:
    """One of another stage's. The last before this stage's own gives what that stage sent."""

    def __init__(self, layer: Any, batch: Pass | None) -> None:
        self.__dict__.update({flag: getattr(layer, flag) for flag in _LAYER_FLAGS if hasattr(layer, flag)})
        self._batch = batch

    def __call__(self, x: mx.array, *arguments: Any, **options: Any) -> Any:
        rows = self._batch.given if self._batch else x
        return (rows, None, None) if "shared_kv" in options else rows


class Table:
    """The embeddings, which a tensor rank is given looked up, and which may also be the output layer."""

    def __init__(self, table: Any, output: Any, batch: Pass) -> None:
        self._table, self.as_linear, self._batch = table, output.as_linear, batch

    def __call__(self, tokens: mx.array) -> Any:
        return self._table(tokens) if self._batch.given is None else mx.array(self._batch.given)


def summed(inner: Callable[..., mx.array], group: Any) -> Callable[..., mx.array]:
    return lambda *arguments, **options: mx.distributed.all_sum(inner(*arguments, **options), group=group)
