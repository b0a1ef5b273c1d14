"""ggml's matrix product, through its C interface, on the same codes as ours."""

import ctypes
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from functools import cache
from types import SimpleNamespace

import torch

from benchmarks.products.contenders import parts_of
from narrowcast._api.ggml_records import to_records
from narrowcast._spec.ggml import GGML_TYPES

_FLOAT32 = 0
_DATA_OFFSET = 248
"""Of the field `data` in `struct ggml_tensor`. It has no setter."""


class _ContextOptions(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


_SIGNATURES = {
    "version": (c_char_p,),
    "init": (c_void_p, _ContextOptions),
    "free": (None, c_void_p),
    "new_tensor_2d": (c_void_p, c_void_p, c_int, c_int64, c_int64),
    "get_data": (c_void_p, c_void_p),
    "mul_mat": (c_void_p, c_void_p, c_void_p, c_void_p),
    "new_graph_custom": (c_void_p, c_void_p, c_size_t, c_bool),
    "build_forward_expand": (None, c_void_p, c_void_p),
    "backend_cpu_init": (c_void_p,),
    "backend_cpu_set_n_threads": (None, c_void_p, c_int),
    "backend_cpu_buffer_type": (c_void_p,),
    "backend_cpu_reg": (c_void_p,),
    "backend_reg_get_proc_address": (c_void_p, c_void_p, c_char_p),
    "backend_get_device": (c_void_p, c_void_p),
    "backend_buft_name": (c_char_p, c_void_p),
    "backend_alloc_ctx_tensors_from_buft": (c_void_p, c_void_p, c_void_p),
    "backend_buffer_free": (None, c_void_p),
    "backend_tensor_set": (None, c_void_p, c_void_p, c_size_t, c_size_t),
    "backend_graph_compute": (c_int, c_void_p, c_void_p),
}


@cache
def load(path):
    """The functions of libggml-cpu and of the libggml-base that it links, without their prefix."""
    library, ggml = ctypes.CDLL(path), SimpleNamespace()
    for name, (result, *arguments) in _SIGNATURES.items():
        setattr(ggml, name, ctypes.CFUNCTYPE(result, *arguments)((f"ggml_{name}", library)))
    ggml.backend = ggml.backend_cpu_init()
    return ggml


def _repacking_buffer_type(ggml):
    address = ggml.backend_reg_get_proc_address(ggml.backend_cpu_reg(), b"ggml_backend_dev_get_extra_bufts")
    types = ctypes.CFUNCTYPE(ctypes.POINTER(c_void_p), c_void_p)(address)(ggml.backend_get_device(ggml.backend))
    for buffer_type in types:
        if not buffer_type:
            raise RuntimeError("this ggml was built without repacking")
        if ggml.backend_buft_name(buffer_type) == b"CPU_REPACK":
            return buffer_type


class Ggml:
    """The graph has one node, which rounds x to int8 and multiplies. A call points its weight at one of the copies."""

    def __init__(self, weight, cases, library, repack):
        self._ggml = ggml = load(library)
        self._context = ggml.init(_ContextOptions(mem_size=2**22, no_alloc=True))
        self._outputs, inputs = weight.shape
        self._tensor_scale = weight.tensor_scale if weight.scheme.two_level else 1
        scheme = cases[0].scheme
        self._weight = ggml.new_tensor_2d(self._context, GGML_TYPES[scheme].number, inputs, self._outputs)
        buffer_type = _repacking_buffer_type(ggml) if repack else ggml.backend_cpu_buffer_type()
        self._buffer = ggml.backend_alloc_ctx_tensors_from_buft(self._context, buffer_type)
        parts = {name: part.numpy() for name, part in parts_of(weight).items()}
        blocks = torch.from_numpy(to_records(scheme, weight.shape, parts))
        ggml.backend_tensor_set(self._weight, blocks.data_ptr(), 0, blocks.nbytes)
        # ggml repacks as it stores, so its own bytes are the ones to copy.
        ctypes.memmove(blocks.data_ptr(), ggml.get_data(self._weight), blocks.nbytes)
        self.arrays = {"blocks": blocks}

    def close(self):
        self._ggml.backend_buffer_free(self._buffer)
        self._ggml.free(self._context)

    def _data_field(self, tensor, address):
        field = c_void_p.from_address(tensor + _DATA_OFFSET)
        field.value = address
        if self._ggml.get_data(tensor) != address:
            raise RuntimeError("this version of ggml lays its tensors out differently")
        return field

    def bind(self, copy, x):
        ggml, blocks = self._ggml, copy["blocks"].data_ptr()
        # ggml's NVFP4 has no tensor scale. Applying it here, before the clock starts, favours ggml.
        x = x * self._tensor_scale
        result = x.new_empty(len(x), self._outputs)
        source = ggml.new_tensor_2d(self._context, _FLOAT32, x.shape[1], len(x))
        product = ggml.mul_mat(self._context, self._weight, source)
        self._data_field(source, x.data_ptr())
        self._data_field(product, result.data_ptr())
        weight_data = self._data_field(self._weight, blocks)
        graph = ggml.new_graph_custom(self._context, 8, False)
        ggml.build_forward_expand(graph, product)
        ggml.backend_cpu_set_n_threads(ggml.backend, torch.get_num_threads())

        def call(x=x):  # ggml has only x's address, so the default keeps x alive.
            weight_data.value = blocks
            ggml.backend_graph_compute(ggml.backend, graph)
            return result

        return call
