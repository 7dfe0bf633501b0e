"""The parts of llama.cpp and ggml that the bindings leave out."""

import ctypes
from typing import Any

import llama_cpp

_pointer, _size = ctypes.c_void_p, ctypes.c_size_t


def function(name: str, result: Any, *arguments: Any) -> Any:
    # Looking a name up in libllama also searches the ggml libraries that it loaded.
    return ctypes.CFUNCTYPE(result, *arguments)((name, llama_cpp.llama_cpp._lib))


tensor_get = function("ggml_backend_tensor_get", None, _pointer, _pointer, _size, _size)
tensor_set = function("ggml_backend_tensor_set", None, _pointer, _pointer, _size, _size)
operation_name = function("ggml_op_name", ctypes.c_char_p, ctypes.c_int)
tensor_bytes = function("ggml_nbytes", _size, _pointer)
cpu_buffer_type = function("ggml_backend_cpu_buffer_type", _pointer)
device_count = function("ggml_backend_dev_count", _size)
device_at = function("ggml_backend_dev_get", _pointer, _size)
device_named = function("ggml_backend_dev_by_name", _pointer, ctypes.c_char_p)
device_name = function("ggml_backend_dev_name", ctypes.c_char_p, _pointer)
device_description = function("ggml_backend_dev_description", ctypes.c_char_p, _pointer)
device_type = function("ggml_backend_dev_type", ctypes.c_int, _pointer)
device_memory = function("ggml_backend_dev_memory", None, _pointer, _pointer, _pointer)
_set_logger = function("llama_log_set", None, _pointer, _pointer)

DISCRETE_GPU, INTEGRATED_GPU = 1, 2
METAL_PREFIX = "MTL"


class GraphNode(ctypes.Structure):
    """`struct ggml_tensor`, as far as its name."""

    _fields_ = (
        ("type", ctypes.c_int),
        ("buffer", _pointer),
        ("shape", ctypes.c_int64 * 4),
        ("strides", _size * 4),
        ("operation", ctypes.c_int),
        ("parameters", ctypes.c_int32 * 16),
        ("flags", ctypes.c_int32),
        ("sources", _pointer * 10),
        ("view_source", _pointer),
        ("view_offset", _size),
        ("data", _pointer),
        ("name", ctypes.c_char * 64),
    )


class BufferOverride(ctypes.Structure):
    _fields_ = (("pattern", ctypes.c_char_p), ("buffer_type", _pointer))


def initialize() -> None:
    # llama.cpp's own logger writes straight to stderr, so its last lines survive an abort.
    _set_logger(None, None)
    llama_cpp.llama_backend_init()
