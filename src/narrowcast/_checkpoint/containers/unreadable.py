"""Files of weights that no container reads: what each is, and what the user can do with it."""

import re
from typing import NamedTuple

from narrowcast._checkpoint.containers.table import CONTAINERS


class _FileType(NamedTuple):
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
_FILE_TYPES = (
    _FileType("a GGML file", _USE_ORIGINAL, rb"lmgg|fmgg|tjgg"),
    _FileType("a NumPy .npy file", f"load it with numpy.load, and {_SAVE_ARRAYS}", rb"\x93NUMPY"),
    _FileType("a NumPy .npz archive", f"load it with numpy.load, and {_SAVE_ARRAYS}", _NPZ, (".npz",)),
    _FileType("a PyTorch checkpoint", _FROM_TORCH, _TORCH_ZIP + b"|" + _TORCH_PICKLE, (".bin",)),
    _FileType("an HDF5 file", f"load it with Keras or h5py, and {_SAVE_ARRAYS}", rb"\x89HDF\r\n\x1a\n", (".h5",)),
    _FileType("a TensorFlow Lite model", _USE_ORIGINAL, rb".{4}TFL3", (".tflite",)),
    _FileType("a PyTorch checkpoint", _FROM_TORCH, suffixes=(".pt", ".pth", ".ckpt")),
    _FileType("an ONNX model", _FROM_ONNX, suffixes=(".onnx", ".onnx_data")),
    _FileType("a Flax msgpack file", f"load it with flax.serialization, and {_SAVE_ARRAYS}", suffixes=(".msgpack",)),
    _FileType("a Keras model", f"load it with Keras, and {_SAVE_ARRAYS}", suffixes=(".keras",)),
    _FileType("a NeMo archive", f"load it with NeMo, and {_SAVE_ARRAYS}", suffixes=(".nemo",)),
    _FileType("a zip archive", "unpack it, and give the safetensors file or folder in it", _ZIP),
    _FileType("a Python pickle", f"if you trust it, load it and {_SAVE_ARRAYS}", rb"\x80[\x02-\x05][\x95c}\](]"),
)

UNREADABLE_SUFFIXES = tuple(suffix for file_type in _FILE_TYPES for suffix in file_type.suffixes)


def unreadable_message(path: str, start: bytes | None = None) -> str | None:
    """What to tell the user of a file that cannot be read, if its name or its first bytes show its type."""
    for file_type in _FILE_TYPES:
        if file_type.signature and start is not None:
            matches = bool(re.match(file_type.signature, start, re.DOTALL))
        else:
            matches = path.lower().endswith(file_type.suffixes)
        if matches:
            readable = " or ".join(container.name for container in reversed(CONTAINERS))
            return f"{path} is {file_type.name}, and only {readable} is read: {file_type.next_step}"
    return None
