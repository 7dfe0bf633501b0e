"""Hooks into llama.cpp's compute graph, through its evaluation callback."""

import ctypes

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from covey.engines.llamacpp import native

_NAME_OFFSET = native.GraphNode.name.offset


class HiddenStateTap:
    """Copies out the last layer's output, for which llama.cpp has no call."""

    def __init__(self, layers: int, rows: int, width: int) -> None:
        self._target = f"l_out-{layers - 1}".encode()
        self._buffer = np.empty((rows, width), np.float32)
        self._address = self._buffer.ctypes.data
        self._sizes_seen: list[int] = []
        self.callback = llama_cpp.ggml_backend_sched_eval_callback(self._visit)

    def _visit(self, node: int, asking: bool, _: object) -> bool:
        if asking:
            return ctypes.string_at(node + _NAME_OFFSET) == self._target
        # ctypes swallows exceptions here, so `take` does the checking.
        size = native.tensor_bytes(node)
        if size <= self._buffer.nbytes:
            native.tensor_get(node, self._address, 0, size)
        self._sizes_seen.append(size)
        return True  # False would skip only the current split, and a GPU would run the rest on garbage

    def take(self, rows: int) -> NDArray[np.float32]:
        sizes, self._sizes_seen = self._sizes_seen, []
        hidden = self._buffer[:rows]
        if sizes != [hidden.nbytes]:
            raise RuntimeError(f"expected one block of {hidden.nbytes} bytes of hidden states, and saw {sizes}")
        return hidden
