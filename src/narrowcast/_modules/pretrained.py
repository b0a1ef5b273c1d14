"""`from_pretrained`.

transformers' own loader builds the model, from a state dict in which each scaled weight is a PackedTensor. So it
renames, stacks and ties the weights, and fills the buffers, as it does for a wide checkpoint. Then `pack` moves the
codes and scales of those parameters into their modules.
"""

import functools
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
from narrowcast._modules.matrices import COMPUTE_DTYPES
from narrowcast._modules.packed_tensor import PackedTensor
from narrowcast._modules.packing import Module, pack, places_of_parameters
from narrowcast._modules.save_guard import guard_against_saving
from narrowcast._modules.weight_reading import unread_weights
from narrowcast._spec.dtypes import dtype_name

_GENERATION_CONFIG_FILE = "generation_config.json"
_SPEAKERS_FILE = "spk_dict.pt"
_MOST_NAMES = 3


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
    try:
        model, findings = _build(transformers, stored, dtype or getattr(torch, stored.format.name))
    except Exception as error:
        # A bad setting may give only a KeyError with its value.
        if not isinstance(error, CheckpointError):
            error.add_note(f"This was while transformers built the model that {src} describes in its config.")
        raise
    _check_complete(stored.source, model, findings)
    for parameter, places in places_of_parameters(model):
        if isinstance(parameter, PackedTensor):
            pack(parameter, places)
    _decode_buffers(model)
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


def _build(transformers: ModuleType, stored: Model, dtype: Any) -> Any:
    """The model, with a PackedTensor for each packed parameter, and what transformers found amiss."""
    model_class, config = _class_and_config(transformers, stored)
    return _loader(transformers, model_class)(
        None,
        config=config,
        generation_config=_generation_config(transformers, model_class, stored.source),
        state_dict=unread_weights(stored, dtype),
        dtype=dtype,
        output_loading_info=True,
        # Otherwise its error only refers to a log. `_check_complete` names the weight.
        ignore_mismatched_sizes=True,
    )


def _folder_of(source: Source) -> Path:
    return source.path if source.folder else source.path.parent


def _class_and_config(transformers: ModuleType, stored: Model) -> tuple[Any, Any]:
    folder = _folder_of(stored.source)
    replaced = stored.architecture.mapped("replaced_classes", "transformers")
    named = [getattr(transformers, replaced.get(name, name), None) for name in stored.classes]
    model_class = next((each for each in named if hasattr(each, "from_pretrained")), None)
    config: Any
    if config_class := getattr(model_class, "config_class", None):
        config = config_class.from_pretrained(folder)
    elif stored.name in transformers.CONFIG_MAPPING:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    else:
        raise stored.source.fault(
            f"is a model of the type {stored.name}, which transformers {transformers.__version__} does not have; "
            "from_pretrained never runs a checkpoint's own code"
        )
    if model_class is None:
        is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
        model_class = transformers.AutoModelForCausalLM if is_causal and not is_encoder else transformers.AutoModel
    if not issubclass(model_class, transformers.PreTrainedModel):
        # An Auto class cannot load from a state dict, so it only picks the class.
        model_class = model_class._model_mapping[type(config)]
    _forget_quantization(config)
    return model_class, config


def _forget_quantization(config: Any) -> None:
    """Or transformers would bring in its own quantizer."""
    vars(config).pop("quantization_config", None)
    for name in config.sub_configs:
        if (inner := getattr(config, name, None)) is not None:
            _forget_quantization(inner)


def _loader(transformers: ModuleType, model_class: Any) -> Any:
    if hasattr(model_class, "load_speakers"):
        # Qwen2.5-Omni's own method adds only a look for its speakers, which fails with no path.
        return functools.partial(transformers.PreTrainedModel.from_pretrained.__func__, model_class)
    return model_class.from_pretrained


def _check_complete(source: Source, model: Module, findings: dict[str, Any]) -> None:
    """transformers puts random values in place of a weight that it lacks, and only logs that."""
    kind = type(model).__name__
    if findings["mismatched_keys"]:
        name, found, wanted = min(findings["mismatched_keys"])
        raise source.fault(f"has {name} in the shape {list(found)}, and by its config {kind} needs {list(wanted)}")
    if missing := sorted(findings["missing_keys"]):
        more = f" and {len(missing) - _MOST_NAMES} more" if len(missing) > _MOST_NAMES else ""
        raise source.fault(f"lacks weights that {kind} needs: {', '.join(missing[:_MOST_NAMES])}{more}")


def _decode_buffers(model: Module) -> None:
    """`--only` can quantize a buffer, such as a table of positions. Only parameters are held packed."""
    for module in model.modules():
        for name, buffer in list(module.named_buffers(recurse=False)):
            if isinstance(buffer, PackedTensor):
                setattr(module, name, buffer.clone())


def _side_file(source: Source, name: str) -> Path:
    """Where a file beside the weights is, if the model has it. One on the Hub is downloaded now."""
    if source.folder and source.folder.has(name):
        source.folder.fetch([name])
    return _folder_of(source) / name


def _generation_config(transformers: ModuleType, model_class: Any, source: Source) -> Any:
    if not model_class.can_generate():
        return None
    config_class = getattr(model_class, "generation_config_class", transformers.GenerationConfig)
    if _side_file(source, _GENERATION_CONFIG_FILE).exists():
        return config_class.from_pretrained(_folder_of(source))
    # Older models keep these settings in their config, from which the model's own config class drops them.
    return config_class.from_pretrained(_folder_of(source), source.config_name, _from_model_config=True)
