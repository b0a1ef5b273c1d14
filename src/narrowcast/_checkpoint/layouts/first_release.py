"""Recognising what narrowcast 0.1.0 wrote.

It described its output truly, but kept the source's other markers of quantization beside that description. Those must
not stop such a checkpoint from opening.
"""

from typing import Any

from narrowcast._checkpoint.side_files import PROVENANCE_FILE
from narrowcast._checkpoint.source import Source

# compressed-tensors itself writes more keys than these, such as its version.
_CONFIG_KEYS = {"quant_method", "format", "quantization_status", "config_groups", "ignore", "kv_cache_scheme"}
_GROUP_KEYS = {"targets", "format", "weights", "input_activations", "output_activations"}


def is_from_first_release(source: Source) -> bool:
    """Only its compressed-tensors output can be told from other tools'. Later releases leave a record in a folder."""
    has_record = source.folder is not None and source.folder.has(PROVENANCE_FILE)
    return not has_record and _is_its_description(source.quantization)


def _is_its_description(description: dict[str, Any]) -> bool:
    if description.get("quant_method") != "compressed-tensors" or description.keys() != _CONFIG_KEYS:
        return False
    groups = description["config_groups"]
    if not isinstance(groups, dict) or groups.keys() != {"group_0"}:
        return False
    return isinstance(groups["group_0"], dict) and groups["group_0"].keys() == _GROUP_KEYS
