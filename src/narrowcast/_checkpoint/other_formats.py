"""Naming files of weights that are not safetensors, and how to make them so."""

import re
from pathlib import PurePath
from typing import NamedTuple


class _Format(NamedTuple):
    name: str
    next_step: str
    signature: bytes | None = None
    """A regular expression for the file's first bytes."""
    suffixes: tuple[str, ...] = ()
    """For a format with no signature."""


_SAVE_ARRAYS = "save its arrays with narrowcast.save_file"
_USE_ORIGINAL = "convert the safetensors model that it was made from"
_FROM_TORCH = "load it with torch.load(..., weights_only=True), and save its tensors with safetensors.torch.save_file"

# A zip archive has its first member's name at byte 30.
_FORMATS = (
    _Format("a GGUF file", _USE_ORIGINAL, rb"GGUF"),
    _Format("a GGML file", _USE_ORIGINAL, rb"lmgg|fmgg|tjgg"),
    _Format("a NumPy .npy file", f"load it with numpy.load, and {_SAVE_ARRAYS}", rb"\x93NUMPY"),
    _Format("a NumPy .npz archive", f"load it with numpy.load, and {_SAVE_ARRAYS}", rb"PK\x03\x04.{26}[ -~]*\.npy"),
    _Format("a PyTorch checkpoint", _FROM_TORCH, rb"PK\x03\x04.{26}[^\x00]*/data\.pkl"),
    _Format("a PyTorch checkpoint", _FROM_TORCH, rb"\x80[\x02-\x05](\x95.{8})?\x8a\x0a\x6c\xfc\x9c\x46"),
    _Format("an HDF5 file", f"load it with Keras or h5py, and {_SAVE_ARRAYS}", rb"\x89HDF\r\n\x1a\n"),
    _Format("a TensorFlow Lite model", _USE_ORIGINAL, rb".{4}TFL3"),
    _Format("a PyTorch checkpoint", _FROM_TORCH, suffixes=(".pt", ".pth", ".ckpt")),
    _Format("an ONNX model", f"{_USE_ORIGINAL}, or load it with onnx and {_SAVE_ARRAYS}", suffixes=(".onnx",)),
    _Format("a Flax msgpack file", f"load it with flax.serialization, and {_SAVE_ARRAYS}", suffixes=(".msgpack",)),
    _Format("a Keras model", f"load it with Keras, and {_SAVE_ARRAYS}", suffixes=(".keras",)),
    _Format("a zip archive", "unpack it, and give the safetensors file or folder in it", rb"PK\x03\x04"),
    _Format("a Python pickle", f"if you trust it, load it and {_SAVE_ARRAYS}", rb"\x80[\x02-\x05][\x95c}\](]"),
)

SIGNATURE_BYTES = 512


def other_format(path: str, start: bytes) -> str | None:
    """What to tell the user of a file that is not safetensors and begins with `start`, if its format is known."""
    suffix = PurePath(path).suffix.lower()
    for format in _FORMATS:
        if suffix in format.suffixes or (format.signature and re.match(format.signature, start, re.DOTALL)):
            return f"{path} is {format.name}, and only safetensors is read: {format.next_step}"
    return None
