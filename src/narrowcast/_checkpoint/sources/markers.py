"""Where a checkpoint says that it is quantized: in its config, its headers or a side file."""

import json
import re
from collections.abc import Iterator
from typing import Any

from narrowcast._checkpoint.containers.base import Header
from narrowcast._checkpoint.disk.json_documents import parse_object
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

_AWQ_KEYS = {"w_bit": "bits", "q_group_size": "group_size"}
_OTHER_METHOD_NAMES = {f"modelopt_{kind}": "modelopt" for kind in ("fp4", "fp8", "mxfp8", "mixed")}

# A codec or a VQ-VAE may use these keys for its latent codes, so their values must tell.
LOOSE_CONFIG_KEYS = ("quantization", "quantize", "quant_config", "quantize_config", "quant_method", "quantization_bit")
_WEIGHT_FIELDS = {"w_bit", "quant_method", "quant_algo", "qformat_weight"}
_WEIGHT_METHOD = re.compile(r".*(gptq|awq|bitsandbytes|bnb|hqq|exl\d|(int|fp|nf|float)\d|\d.?bit|w\da\d).*", re.I)

_QUANTIZATION_WORD = re.compile(r"(?<![a-z])quant(s|i[sz](ation|ed|e))?(?![a-z])", re.I)
# Training settings, the names of tied tensors, and a codec's sizes.
_ORDINARY_HEADER_KEY = re.compile(r"ss_.*|.*\.(weight|bias)|.*_(levels|dim|channels)")
_CONTENT_HASH = re.compile(r"modelspec\.hash_.*|sshs_\w+_hash")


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
    if not any(entry.name.endswith(".qweight") for header in headers for entry in header.entries):
        return {}
    if gptq := folder.read_optional(GPTQ_FILE):
        return _with_usual_method(gptq | {"quant_method": gptq.get("quant_method") or "gptq"})
    if awq := folder.read_optional(AWQ_FILE):
        return {"quant_method": "awq"} | {_AWQ_KEYS.get(key, key): value for key, value in awq.items()}
    return {}


def _with_usual_method(description: dict[str, Any]) -> dict[str, Any]:
    """The description, with the quant_method by which we know its layout. Some have another, and some none."""
    method = description.get("quant_method")
    if method == "mxfp8":
        return {"activation_scheme": "dynamic", **description, "quant_method": "fp8", "weight_block_size": [1, 32]}
    if method:
        return {**description, "quant_method": _OTHER_METHOD_NAMES.get(str(method), str(method).lower())}
    if description.get("load_in_4bit") or description.get("load_in_8bit"):
        return {**description, "quant_method": "bitsandbytes"}
    if description.keys() >= {"bits", "desc_act"}:
        return {**description, "quant_method": "gptq"}
    if description.keys() >= {"bits", "group_size"}:
        return {**description, "quant_method": "mlx"}
    return description


def objects_in(table: Any) -> list[dict[str, Any]]:
    """Those values of a JSON object that are objects themselves."""
    return [value for value in table.values() if isinstance(value, dict)] if isinstance(table, dict) else []


def described_in(config: dict[str, Any] | None, place: str) -> Iterator[dict[str, Any]]:
    """Each description of a layout in a config, in the form of transformers' quantization_config."""
    for section in config_sections(config):
        for key in QUANTIZATION_KEYS:
            if value := section.get(key):
                if not isinstance(value, dict):
                    raise CheckpointError(f"{place}: the config's {key} must be a JSON object")
                yield _with_usual_method(value)
        if isinstance(value := section.get("quantization"), dict):
            if value.keys() & {"qformat_weight", "quant_method"}:
                yield _from_mistral(value)
            elif value.keys() >= {"bits", "group_size"}:
                yield {**value, "quant_method": "mlx"}


def _from_mistral(fields: dict[str, Any]) -> dict[str, Any]:
    """The `quantization` of a params.json, as vLLM understands it."""
    if "qformat_weight" not in fields:
        return {**fields, "quant_method": str(fields["quant_method"]).lower().replace("_", "-")}
    format, scheme = fields["qformat_weight"], fields.get("qscheme_weight")
    if format != "fp8_e4m3" or scheme not in (None, "TENSOR", "CHANNEL", "BLOCK"):
        return {"quant_method": f"Mistral's {format}" + (f" by {scheme}" if scheme else "")}
    is_dynamic = fields.get("qscheme_act") in ("NO_SCALES", "BLOCK")
    description: dict[str, Any] = {"quant_method": "fp8", "activation_scheme": "dynamic" if is_dynamic else "static"}
    if scheme == "BLOCK":
        description["weight_block_size"] = [fields.get("block_size_out"), fields.get("block_size_in")]
    return description


def embedded_quantization(headers: list[Header]) -> dict[str, Any]:
    """A lone file has no config.json, so ours and some others carry a quantization_config in their metadata."""
    for header in headers:
        if description := metadata_object(header, QUANTIZATION_KEYS[0]):
            return _with_usual_method(description)
        # Some of ModelOpt's files have a whole config under ComfyUI's key.
        if (description := metadata_object(header, COMFYUI_KEY)).keys() & {"quant_method", "quant_algo"}:
            return description
        for description in described_in(_embedded_config(header.metadata), header.path):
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
    return is_ours or is_header_marker(key) or is_torchao_record(value) or bool(_CONTENT_HASH.fullmatch(key))
