"""`from_pretrained`. Once the model is built, `pack` moves its codes and scales into their modules."""

import os
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from narrowcast._arrays.torch import find_device
from narrowcast._checkpoint.disk.user_input import PathLike
from narrowcast._checkpoint.layouts.checkpoint import read_checkpoint
from narrowcast._checkpoint.models.model import Model, ModelKind
from narrowcast._checkpoint.sources.opening import open_model
from narrowcast._checkpoint.sources.source import Source
from narrowcast._errors import CheckpointError
from narrowcast._modules.building import GENERATION_CONFIG_FILE, build, folder_of
from narrowcast._modules.matrices import COMPUTE_DTYPES
from narrowcast._modules.packed_tensor import PackedTensor
from narrowcast._modules.packing import Module, pack, places_of_parameters
from narrowcast._modules.save_guard import guard_against_saving
from narrowcast._spec.dtypes import dtype_name

_SPEAKERS_FILE = "spk_dict.pt"


def from_pretrained(src: PathLike, *, device: Any = None, dtype: Any = None) -> Module:
    """The transformers model in a folder or on the Hub, in evaluation mode, with its quantized weights still packed.

    `dtype` is that of the activations and the other weights: float32, float16 or bfloat16. The default is the
    config's. The model's class is the one that the config names. Code in the checkpoint is never run.
    """
    transformers = _import_transformers()
    dtype = _checked_dtype(dtype)
    if device is not None:
        # A device that is not there should fail now, and not after the weights are read.
        device = torch.empty(0, device=find_device(device)).device
    stored = _open(src)
    _side_file(stored.source, GENERATION_CONFIG_FILE)
    model = build(transformers, stored, dtype or getattr(torch, stored.format.name), folder_of(stored.source))
    for parameter, places in places_of_parameters(model):
        if isinstance(parameter, PackedTensor):
            pack(parameter, places)
    guard_against_saving(model)
    model.name_or_path = model.config.name_or_path = os.fspath(src)
    if hasattr(model, "load_speakers"):
        model.load_speakers(_side_file(stored.source, _SPEAKERS_FILE))
    return model if device is None else model.to(device)


def _import_transformers() -> ModuleType:
    try:
        import transformers
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"from_pretrained needs transformers 5: run `pip install transformers` ({error})", name="transformers"
        ) from None
    if int(transformers.__version__.partition(".")[0]) < 5:
        raise ImportError(f"from_pretrained needs transformers 5, not {transformers.__version__}")
    module: ModuleType = transformers
    return module


def _checked_dtype(dtype: Any) -> Any:
    """transformers' users also write a dtype's name, and "auto" for the default."""
    if dtype is None or dtype == "auto":
        return None
    for known in COMPUTE_DTYPES:
        if dtype in (known, dtype_name(known)):
            return known
    raise TypeError(f"dtype must be torch.float32, torch.float16 or torch.bfloat16, not {dtype!r}")


def _open(src: PathLike) -> Model:
    source = open_model(src, weights_only=True)
    if not isinstance(source, Source):
        raise CheckpointError(f"{source.path} is a diffusers pipeline, and from_pretrained needs a transformers model")
    stored = Model(source, read_checkpoint(source).tensors)
    if stored.kind != ModelKind.TRANSFORMERS:
        raise source.fault(f"is {stored.kind.value}; from_pretrained needs a folder with transformers' config.json")
    return stored


def _side_file(source: Source, name: str) -> Path:
    """Where a file beside the weights is, if the model has it. One on the Hub is downloaded now."""
    if source.folder and source.folder.has(name):
        source.folder.fetch([name])
    return folder_of(source) / name
