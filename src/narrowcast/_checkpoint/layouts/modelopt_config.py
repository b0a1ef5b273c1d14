"""Writing ModelOpt's description, which it keeps twice: in config.json, and in another form in a file of its own."""

from typing import Any

from narrowcast._checkpoint.layouts.outcome import Group, Outcome
from narrowcast._checkpoint.models.model import module_of
from narrowcast._checkpoint.tensors.scheme_names import family_of

PRODUCER = {"name": "narrowcast"}

_ALGORITHMS = {"fp8_tensor": "FP8", "fp8_channel": "FP8_PER_CHANNEL_PER_TOKEN", "mxfp8": "MXFP8", "nvfp4": "NVFP4"}


def quantization_config(outcome: Outcome) -> dict[str, Any]:
    if len(outcome.groups) == 1:
        algorithm = _algorithm(outcome.groups[0])
    else:
        layers = {
            module_of(piece.name): _algorithm(group)
            for group in outcome.groups
            for tensor in group.tensors
            for piece in tensor.pieces
        }
        algorithm = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    kv_cache = {"dynamic": False, "num_bits": 8, "type": "float"}
    return {
        **algorithm,
        **({"kv_cache_scheme": kv_cache} if outcome.attention.kv_cache else {}),
        "ignore": _ignored(outcome),
        "producer": PRODUCER,
    }


def side_document(description: dict[str, Any]) -> dict[str, Any]:
    quantization: dict[str, Any] = {
        key: description[key] for key in ("quant_algo", "group_size", "quantized_layers") if key in description
    }
    quantization |= {
        "kv_cache_quant_algo": "FP8" if "kv_cache_scheme" in description else None,
        "exclude_modules": description["ignore"],
    }
    return {"producer": PRODUCER, "quantization": quantization}


def _algorithm(group: Group) -> dict[str, Any]:
    name, block = _ALGORITHMS[family_of(group.scheme)], group.scheme.block
    if name == "NVFP4" and group.activations.kind == "none":
        name = "W4A16_NVFP4"
    return {"quant_algo": name, **({"group_size": block[1]} if block and block[1] > 0 else {})}


def _ignored(outcome: Outcome) -> list[str]:
    """Engines ask about a layer's experts as one module. They build an output head even where it is tied."""
    model = outcome.model
    experts = {model.experts_module(tensor): None for tensor in outcome.unscaled}
    partly_scaled = {model.experts_module(tensor) for tensor in outcome.scaled}
    whole_layers = [module for module in experts if module and module not in partly_scaled]
    head = ["lm_head"] if "lm_head" in outcome.implied_modules else []
    return list(dict.fromkeys([*outcome.unscaled_modules, *whole_layers, *head]))
