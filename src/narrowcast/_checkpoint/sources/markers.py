"""Where a checkpoint says that it is quantized: in its config, its headers or a side file."""

import json
import re
from collections.abc import Iterator
from typing import Any, TypeGuard

from narrowcast._checkpoint.containers.base import Header
from narrowcast._checkpoint.disk.json_documents import parse_object
from narrowcast._checkpoint.sources.descriptions import from_auto_gptq_header, from_mistral, standardized
from narrowcast._checkpoint.sources.folders import Folder
from narrowcast._errors import CheckpointError

QUANTIZATION_KEYS = ("quantization_config", "compression_config")
MODELOPT_FILE = "hf_quant_config.json"
GPTQ_FILE = "quantize_config.json"
AWQ_FILE = "quant_config.json"
COMFYUI_KEY = "_quantization_metadata"
TORCHAO_KEY = "tensor_names"

MARKER_FILES = {
    GPTQ_FILE: "GPTQ",
    AWQ_FILE: "AWQ",
    "quantization_map.json": "Quanto",
    "quanto_qmap.json": "Quanto",
    "quant_model_description.json": "ModelSlim",
    "quantization_config.json": "a method of its own",
}

# A codec or a VQ-VAE may use these keys for its latent codes, so their values must tell.
LOOSE_CONFIG_KEYS = ("quantization", "quantize", "quant_config", "quantize_config", "quant_method", "quantization_bit")
_WEIGHT_FIELDS = {"w_bit", "quant_method", "quant_algo", "qformat_weight"}
_WEIGHT_METHOD = re.compile(r".*(gptq|awq|bitsandbytes|bnb|hqq|exl\d|(int|fp|nf|float)\d|\d.?bit|w\da\d).*", re.I)

_QUANTIZATION_WORD = re.compile(r"(?<![a-z])quant(s|i[sz](ation|ed|e))?(?![a-z])", re.I)
# Training settings, the names of tied tensors, and a codec's sizes.
_ORDINARY_HEADER_KEY = re.compile(r"ss_.*|.*\.(weight|bias)|.*_(levels|dim|channels)")
# Hashes of the tensors, and AutoGPTQ's settings.
_KEY_ABOUT_BYTES = re.compile(r"modelspec\.hash_.*|sshs_\w+_hash|(auto_)?gptq_\w+")


def config_sections(config: dict[str, Any] | None) -> list[dict[str, Any]]:
    """A config and those nested in it, as the sub-models of a multimodal model have."""
    nested = [
        value
        for key, value in (config or {}).items()
        if key.endswith("_config") and key not in QUANTIZATION_KEYS and isinstance(value, dict)
    ]
    return [config, *(section for value in nested for section in config_sections(value))] if config else []


def find_quantization(folder: Folder, config: dict[str, Any] | None, headers: list[Header]) -> dict[str, Any]:
    """The description of the layout, from the first place that has one."""
    # MLX goes by this key alone. Its converter may leave the source's own quantization_config beside it.
    if _is_mlx_description(mlx := (config or {}).get("quantization")) and any(map(has_mlx_words, headers)):
        return {**mlx, "quant_method": "mlx"}
    description = next(described_in(config, str(folder)), {})
    if description.get("quant_method") in (None, "gptq", "awq") and (beside := _described_beside(folder, headers)):
        return beside | description
    if description:
        return description
    if modelopt := folder.read_optional(MODELOPT_FILE):
        nested = modelopt.get("quantization")
        return {**modelopt, **(nested if isinstance(nested, dict) else {}), "quant_method": "modelopt"}
    return embedded_quantization(headers)


def _described_beside(folder: Folder, headers: list[Header]) -> dict[str, Any]:
    """GPTQ and AWQ have files of their own, which in older models are the only description."""
    if not any(map(_has_gptq_names, headers)):
        return {}
    if gptq := folder.read_optional(GPTQ_FILE):
        return standardized(gptq | {"quant_method": gptq.get("quant_method") or "gptq"})
    if awq := folder.read_optional(AWQ_FILE):
        return standardized({"quant_method": "awq"} | awq)
    return {}


def has_mlx_words(header: Header) -> bool:
    return any(entry.dtype == "uint32" and entry.name.endswith(".weight") for entry in header.entries)


def _has_gptq_names(header: Header) -> bool:
    return any(entry.name.endswith(".qweight") for entry in header.entries)


def described_in(config: dict[str, Any] | None, place: str) -> Iterator[dict[str, Any]]:
    """Each description of a layout in a config, in the form of transformers' quantization_config."""
    for section in config_sections(config):
        for key in QUANTIZATION_KEYS:
            if value := section.get(key):
                if not isinstance(value, dict):
                    raise CheckpointError(f"{place}: the config's {key} must be a JSON object")
                yield standardized(value)
        if isinstance(value := section.get("quantization"), dict):
            if value.keys() & {"qformat_weight", "quant_method"}:
                yield from_mistral(value)
            elif _is_mlx_description(value):
                yield {**value, "quant_method": "mlx"}


def _is_mlx_description(value: Any) -> TypeGuard[dict[str, Any]]:
    return isinstance(value, dict) and value.keys() >= {"bits", "group_size"} and "quant_method" not in value


def embedded_quantization(headers: list[Header]) -> dict[str, Any]:
    """A lone file has no config.json, so ours and some others carry a quantization_config in their metadata."""
    for header in headers:
        if description := metadata_object(header, QUANTIZATION_KEYS[0]):
            return standardized(description)
        # Some of ModelOpt's files have a whole config under ComfyUI's key.
        if (description := metadata_object(header, COMFYUI_KEY)).keys() & {"quant_method", "quant_algo"}:
            return description
        for description in described_in(_embedded_config(header.metadata), header.path):
            return description
        if (description := from_auto_gptq_header(header.metadata)) and _has_gptq_names(header):
            return description
    return {}


def metadata_object(header: Header, key: str) -> dict[str, Any]:
    text = header.metadata.get(key)
    return parse_object(text, f"{header.path}: the {key} metadata") if text else {}


def _embedded_config(metadata: dict[str, str]) -> dict[str, Any]:
    """The model's config, which single-file diffusion models may carry. The key is also used for free text."""
    try:
        return parse_object(metadata.get("config", "{}"), "config")
    except CheckpointError:
        return {}


def is_config_marker(key: str, value: Any) -> bool:
    """Whether a setting other than quantization_config surely says that the weights are quantized."""
    if key not in LOOSE_CONFIG_KEYS:
        return False
    if isinstance(value, dict):
        return bool(value.keys() & _WEIGHT_FIELDS) or value.keys() >= {"bits", "group_size"}
    if isinstance(value, str):
        return bool(_WEIGHT_METHOD.fullmatch(value[:100]))
    return key == "quantization_bit" and bool(value)


def is_header_marker(key: str) -> bool:
    return bool(_QUANTIZATION_WORD.search(key)) and not _ORDINARY_HEADER_KEY.fullmatch(key)


def remove_markers(config: dict[str, Any]) -> None:
    """Take out, in place, all that a config says about how the source's weights were quantized."""
    for section in config_sections(config):
        for key, value in list(section.items()):
            if key in QUANTIZATION_KEYS or is_config_marker(key, value):
                del section[key]


def without_markers(metadata: dict[str, str]) -> dict[str, str]:
    """A source header's metadata, less what describes its own bytes. Our own keys go too, to be written anew."""
    kept = {key: value for key, value in metadata.items() if not _describes_bytes(key, value)}
    if any(map(is_torchao_record, metadata.values())):
        kept.pop(TORCHAO_KEY, None)
    config = _embedded_config(metadata)
    before = json.dumps(config)
    remove_markers(config)
    if (after := json.dumps(config)) != before:
        kept["config"] = after
    return kept


def is_torchao_record(value: str) -> bool:
    """torchao describes each tensor's class in the metadata, under the tensor's name."""
    return value.startswith('{"_type":')


def _describes_bytes(key: str, value: str) -> bool:
    is_ours = key.partition(".")[0] == "narrowcast"
    return is_ours or is_header_marker(key) or is_torchao_record(value) or bool(_KEY_ABOUT_BYTES.fullmatch(key))
