"""Exact conversions between wide floats and narrow formats, at memory speed."""

import importlib
from typing import TYPE_CHECKING, Any

from narrowcast import _hooks
from narrowcast._errors import BackendError, CheckpointError, RangeError
from narrowcast._settings import get_num_threads, set_num_threads
from narrowcast._spec.formats import FORMATS, FloatFormat, Format, IntFormat, get_format
from narrowcast._spec.rounding import Stochastic
from narrowcast._spec.schemes import SCHEMES, Scheme, get_scheme
from narrowcast._version import __version__ as __version__

if TYPE_CHECKING:
    from narrowcast._api.blocks import dequantize, fake_quantize, quantize
    from narrowcast._api.elements import cast, codes_equal, decode, encode, pack, round, transcode, unpack
    from narrowcast._api.linear import linear
    from narrowcast._api.quantized import Quantized
    from narrowcast._api.swizzle import swizzle_scales, unswizzle_scales
    from narrowcast._api.user_kernels import kernel
    from narrowcast._checkpoint.comparison import compare
    from narrowcast._checkpoint.convert.conversion import convert
    from narrowcast._checkpoint.inspection import inspect
    from narrowcast._checkpoint.save_and_load import load_file, save_file
    from narrowcast._export import emit
    from narrowcast._quality.evaluation import evaluate

__all__ = [
    "FORMATS",
    "SCHEMES",
    "BackendError",
    "CheckpointError",
    "FloatFormat",
    "Format",
    "IntFormat",
    "Quantized",
    "RangeError",
    "Scheme",
    "Stochastic",
    "cast",
    "codes_equal",
    "compare",
    "convert",
    "decode",
    "dequantize",
    "emit",
    "encode",
    "evaluate",
    "fake_quantize",
    "get_format",
    "get_num_threads",
    "get_scheme",
    "inspect",
    "kernel",
    "linear",
    "load_file",
    "pack",
    "quantize",
    "round",
    "save_file",
    "set_num_threads",
    "swizzle_scales",
    "transcode",
    "unpack",
    "unswizzle_scales",
]

_MODULES = {
    "_api.blocks": ("dequantize", "fake_quantize", "quantize"),
    "_api.elements": ("cast", "codes_equal", "decode", "encode", "pack", "round", "transcode", "unpack"),
    "_api.linear": ("linear",),
    "_api.quantized": ("Quantized",),
    "_api.swizzle": ("swizzle_scales", "unswizzle_scales"),
    "_api.user_kernels": ("kernel",),
    "_checkpoint.comparison": ("compare",),
    "_checkpoint.convert.conversion": ("convert",),
    "_checkpoint.save_and_load": ("load_file", "save_file"),
    "_checkpoint.inspection": ("inspect",),
    "_export": ("emit",),
    "_quality.evaluation": ("evaluate",),
}
_LOADED_ON_USE = {name: module for module, names in _MODULES.items() for name in names}


def _torch_routing() -> Any:
    # An import statement, because `torch.compile` may be the first to come here, and it cannot read `importlib`.
    from narrowcast._torch import routing

    return routing


def _calibrator_class() -> Any:
    from narrowcast._quality.extra import require_extra

    require_extra("calibration")
    from narrowcast._quality.calibration import Calibrator

    return Calibrator


_hooks.torch_routing, _hooks.calibrator_class = _torch_routing, _calibrator_class

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _LOADED_ON_USE:
            raise AttributeError(f"module 'narrowcast' has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"narrowcast.{_LOADED_ON_USE[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return __all__
