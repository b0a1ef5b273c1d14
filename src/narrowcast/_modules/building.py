"""Building a transformers model from a checkpoint.

transformers' own loader does it, from a state dict in which each scaled weight is a PackedTensor. So it renames, stacks
and ties the weights, and fills the buffers, as it does for a wide checkpoint.
"""

import functools
from pathlib import Path
from types import ModuleType
from typing import Any

from narrowcast._checkpoint.models.model import Model
from narrowcast._checkpoint.sources.side_files import CONFIG_FILE
from narrowcast._checkpoint.sources.source import Source
from narrowcast._errors import CheckpointError
from narrowcast._modules.packed_tensor import PackedTensor
from narrowcast._modules.packing import Module
from narrowcast._modules.weight_reading import unread_weights

GENERATION_CONFIG_FILE = "generation_config.json"
_MOST_NAMES = 3


def build(transformers: ModuleType, stored: Model, dtype: Any, folder: Path, **options: Any) -> Module:
    """The model, with a PackedTensor for each packed parameter. `folder` has its config."""
    try:
        model_class, config = _class_and_config(transformers, stored, folder)
        model, findings = _loader(transformers, model_class)(
            None,
            config=config,
            generation_config=_generation_config(transformers, model_class, folder),
            state_dict=unread_weights(stored, dtype),
            dtype=dtype,
            output_loading_info=True,
            # Otherwise its error only refers to a log. `_check_complete` names the weight.
            ignore_mismatched_sizes=True,
            **options,
        )
    except Exception as error:
        # A bad setting may give only a KeyError with its value.
        if not isinstance(error, CheckpointError):
            error.add_note(
                f"This was while transformers built the model that {stored.source.path} describes in its config."
            )
        raise
    _check_complete(stored.source, model, findings)
    _decode_buffers(model)
    return model


def folder_of(source: Source) -> Path:
    return source.path if source.folder else source.path.parent


def _class_and_config(transformers: ModuleType, stored: Model, folder: Path) -> tuple[Any, Any]:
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


def _generation_config(transformers: ModuleType, model_class: Any, folder: Path) -> Any:
    if not model_class.can_generate():
        return None
    config_class = getattr(model_class, "generation_config_class", transformers.GenerationConfig)
    if (folder / GENERATION_CONFIG_FILE).exists():
        return config_class.from_pretrained(folder)
    # Older models keep these settings in their config, from which the model's own config class drops them.
    return config_class.from_pretrained(folder, CONFIG_FILE, _from_model_config=True)
