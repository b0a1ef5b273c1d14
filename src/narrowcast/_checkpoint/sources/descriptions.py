"""The many ways in which tools describe a layout, each put into the form of transformers' quantization_config."""

from typing import Any, TypeAlias

Description: TypeAlias = dict[str, Any]

_AWQ_KEYS = {"w_bit": "bits", "q_group_size": "group_size"}
_GPTQ_KEYS = {"desc_act", "sym", "damp_percent"}
_OTHER_METHOD_NAMES = {f"modelopt_{kind}": "modelopt" for kind in ("fp4", "fp8", "mxfp8", "mixed")}

_GPTQ = {"quant_method": "gptq", "checkpoint_format": "gptq"}
_GPTQ_V2 = {"quant_method": "gptq", "checkpoint_format": "gptq_v2"}
_AWQ = {"quant_method": "awq"}
_AUTO_ROUND_PACKINGS = {
    "auto": _GPTQ,
    "auto_round:auto_gptq": _GPTQ,
    "auto_round:gptq": _GPTQ,
    "auto_round": _GPTQ_V2,
    "auto_round:gptqmodel": _GPTQ_V2,
    "auto_round:auto_awq": _AWQ,
    "auto_round:awq": _AWQ,
}


def objects_in(table: Any) -> list[dict[str, Any]]:
    """Those values of a JSON object that are objects themselves."""
    return [value for value in table.values() if isinstance(value, dict)] if isinstance(table, dict) else []


def standardized(description: Description) -> Description:
    """With the quant_method and the keys by which we know its layout. Some have another method, and some none."""
    method = str(description.get("quant_method") or "").lower() or _implied_method(description)
    if not method:
        return description
    if method == "mxfp8":
        return {"activation_scheme": "dynamic", **description, "quant_method": "fp8", "weight_block_size": [1, 32]}
    if method == "auto-round" and "bits" in description:
        return _from_auto_round(description)
    if method == "awq":
        description = {_AWQ_KEYS.get(key, key): value for key, value in description.items()}
    return {**description, "quant_method": _OTHER_METHOD_NAMES.get(method, method)}


def _implied_method(description: Description) -> str | None:
    if description.get("load_in_4bit") or description.get("load_in_8bit"):
        return "bitsandbytes"
    if "bits" in description and description.keys() & _GPTQ_KEYS:
        return "gptq"
    return "mlx" if description.keys() >= {"bits", "group_size"} else None


def _from_auto_round(description: Description) -> Description:
    """Its integers are packed as GPTQ's or AWQ's. `extra_config` has the layers with settings of their own."""
    fields = dict(description)
    # Older versions name the packing as their back end.
    packing = str(fields.pop("packing_format", None) or fields.get("backend") or "auto")
    if packing not in _AUTO_ROUND_PACKINGS:
        return {"quant_method": f"auto-round's packing {packing}"}
    layers = objects_in(fields.get("extra_config"))
    if not str(kind := fields.get("data_type", "int")).startswith("int"):
        return {"quant_method": f"auto-round's data_type {kind}"}
    dynamic = {
        str(index): {key: layer[key] for key in ("bits", "group_size", "sym") if layer.get(key) is not None}
        for index, layer in enumerate(layers)
        if layer.get("bits") not in (16, 32)
    }
    return fields | _AUTO_ROUND_PACKINGS[packing] | {"dynamic": dynamic, "zero_point": not fields.get("sym", True)}


def from_auto_gptq_header(metadata: dict[str, str]) -> Description:
    """AutoGPTQ repeats its settings in the header, so its files can be read without their config."""
    try:
        sizes = {key: int(metadata[f"gptq_{key}"]) for key in ("bits", "group_size")}
    except (KeyError, ValueError):
        return {}
    return {"quant_method": "gptq", "checkpoint_format": metadata.get("gptq_checkpoint_format"), **sizes}


def from_mistral(fields: Description) -> Description:
    """The `quantization` of a params.json, as vLLM understands it."""
    if "qformat_weight" not in fields:
        return {**fields, "quant_method": str(fields["quant_method"]).lower().replace("_", "-")}
    format, scheme = fields["qformat_weight"], fields.get("qscheme_weight")
    if format != "fp8_e4m3" or scheme not in (None, "TENSOR", "CHANNEL", "BLOCK"):
        return {"quant_method": f"Mistral's {format}" + (f" by {scheme}" if scheme else "")}
    is_dynamic = fields.get("qscheme_act") in ("NO_SCALES", "BLOCK")
    description: Description = {"quant_method": "fp8", "activation_scheme": "dynamic" if is_dynamic else "static"}
    if scheme == "BLOCK":
        description["weight_block_size"] = [fields.get("block_size_out"), fields.get("block_size_in")]
    return description
