"""Naming files of weights that are not safetensors, and how to make them so."""

import re
from typing import NamedTuple


class _Format(NamedTuple):
    name: str
    next_step: str
    signature: bytes | None = None
    """A regular expression for the file's first bytes."""
    suffixes: tuple[str, ...] = ()
    """Trusted only where there is no signature, or where the file is not at hand."""


_SAVE_ARRAYS = "save its arrays with narrowcast.save_file"
_USE_ORIGINAL = "convert the safetensors model that it was made from"
_FROM_ONNX = f"{_USE_ORIGINAL}, or load it with onnx and {_SAVE_ARRAYS}"
_FROM_TORCH = (
    "load it with torch.load(..., weights_only=True), and save its tensors with safetensors.torch.save_file, "
    "or load the model and call its save_pretrained"
)

# A zip archive has its first member's name at byte 30.
_ZIP = rb"PK\x03\x04"
_NPZ = _ZIP + rb".{26}[ -~]*\.npy"
_TORCH_ZIP = _ZIP + rb".{26}[^\x00]*/data\.pkl"
_TORCH_PICKLE = rb"\x80[\x02-\x05](\x95.{8})?\x8a\x0a\x6c\xfc\x9c\x46"

# The first match wins, so any zip archive and any pickle come last.
_FORMATS = (
    _Format("a GGUF file", _USE_ORIGINAL, rb"GGUF", (".gguf",)),
    _Format("a GGML file", _USE_ORIGINAL, rb"lmgg|fmgg|tjgg"),
    _Format("a NumPy .npy file", f"load it with numpy.load, and {_SAVE_ARRAYS}", rb"\x93NUMPY"),
    _Format("a NumPy .npz archive", f"load it with numpy.load, and {_SAVE_ARRAYS}", _NPZ, (".npz",)),
    _Format("a PyTorch checkpoint", _FROM_TORCH, _TORCH_ZIP + b"|" + _TORCH_PICKLE, (".bin",)),
    _Format("an HDF5 file", f"load it with Keras or h5py, and {_SAVE_ARRAYS}", rb"\x89HDF\r\n\x1a\n", (".h5",)),
    _Format("a TensorFlow Lite model", _USE_ORIGINAL, rb".{4}TFL3", (".tflite",)),
    _Format("a PyTorch checkpoint", _FROM_TORCH, suffixes=(".pt", ".pth", ".ckpt")),
    _Format("an ONNX model", _FROM_ONNX, suffixes=(".onnx", ".onnx_data")),
    _Format("a Flax msgpack file", f"load it with flax.serialization, and {_SAVE_ARRAYS}", suffixes=(".msgpack",)),
    _Format("a Keras model", f"load it with Keras, and {_SAVE_ARRAYS}", suffixes=(".keras",)),
    _Format("a NeMo archive", f"load it with NeMo, and {_SAVE_ARRAYS}", suffixes=(".nemo",)),
    _Format("a zip archive", "unpack it, and give the safetensors file or folder in it", _ZIP),
    _Format("a Python pickle", f"if you trust it, load it and {_SAVE_ARRAYS}", rb"\x80[\x02-\x05][\x95c}\](]"),
)

OTHER_SUFFIXES = tuple(suffix for format in _FORMATS for suffix in format.suffixes)
SIGNATURE_BYTES = 512


def other_format(path: str, start: bytes | None = None) -> str | None:
    """What to tell the user of a file that is not safetensors, if its name or its first bytes show its format."""
    for format in _FORMATS:
        if format.signature and start is not None:
            matches = bool(re.match(format.signature, start, re.DOTALL))
        else:
            matches = path.lower().endswith(format.suffixes)
        if matches:
            return f"{path} is {format.name}, and only safetensors is read: {format.next_step}"
    return None
