"""Which files of a folder make up its checkpoint. A doubtful file is taken to be the user's own."""

import json
import os
import re
from collections.abc import Collection, Iterable
from pathlib import Path, PurePosixPath
from typing import Any

from narrowcast._checkpoint.weight_files import SUFFIX

_PIPELINE_INDEX = "model_index.json"
_LARGEST_JSON = 64_000_000

# Any word can be a variant, but `model.backup.safetensors` is more likely the user's own.
_VARIANT = r"(\.(b?f\d+|fp\d+\w*|b?float\d+\w*|int\d+|(non_?|no_)?ema|\d+))?"
_SERIES = rf"{_VARIANT}(\.safetensors)?([-_]\d+-of-\d+)?{_VARIANT}"
_INDEX = rf"(\.index{_VARIANT}\.json)?"

# The names that loaders look for, with their shards, variants and indexes.
_MODEL_FILE = re.compile(
    rf"((model|pytorch_model|diffusion_pytorch_model|consolidated){_SERIES}\.safetensors"
    rf"|(pytorch_model|diffusion_pytorch_model){_SERIES}\.bin"
    rf"|(flax_model|diffusion_flax_model){_SERIES}\.msgpack"
    rf"|consolidated{_SERIES}\.pth?"
    rf"|tf_model{_SERIES}\.h5){_INDEX}"
)
_ADAPTER_WEIGHTS = {"adapter_model.safetensors", "adapter_model.bin"}
_WEIGHTS_SUFFIXES = (SUFFIX, ".bin", ".msgpack", ".pt", ".pth", ".h5")
_CONFIGS = {
    "config.json",
    "hf_quant_config.json",
    "quant_config.json",
    "quantize_config.json",
    "quantization_config.json",
}
_MODEL_KEYS = {"model_type", "architectures", "_class_name", "quantization_config"}
_MISTRAL_KEYS = {"dim", "n_layers", "quantization", "quantization_config"}


def is_weights(name: str) -> bool:
    return name.endswith(_WEIGHTS_SUFFIXES)


def is_index(name: str) -> bool:
    return ".index." in name and name.endswith(".json")


def checkpoint_files(folder: Path, written: Collection[str]) -> set[str]:
    """The weights, indexes and configs, by their paths in the folder. Empty if its top level has no checkpoint.

    `written` has the paths that the new checkpoint will take.
    """
    names = _file_names(folder)
    components = {str(path.parent) for path in map(PurePosixPath, written) if _MODEL_FILE.fullmatch(path.name)}
    weights = _model_weights(folder, names)
    if _PIPELINE_INDEX in names:
        components |= _read_object(folder / _PIPELINE_INDEX).keys()
        found = {_PIPELINE_INDEX} | weights | _configs(folder, names)
    elif weights := weights or _oddly_named_weights(folder, names, written):
        found = weights | _configs(folder, names)
    elif weights := names & _ADAPTER_WEIGHTS:
        # Beside a model an adapter is an extra. Alone, it is the checkpoint.
        found = weights | (names & {"adapter_config.json"})
    else:
        return set()
    for component in _real_paths(folder, components):
        inner = folder / component
        if inner.is_dir() and not inner.is_symlink() and (weights := _model_weights(inner, _file_names(inner))):
            found |= {f"{component}/{name}" for name in weights | _configs(inner, _file_names(inner))}
    return found


def _file_names(folder: Path) -> set[str]:
    return {path.name for path in folder.iterdir() if not path.is_dir()}


def _model_weights(folder: Path, names: set[str]) -> set[str]:
    standard = set(filter(_MODEL_FILE.fullmatch, names))
    return standard | _listed_shards(folder, filter(is_index, standard))


def _oddly_named_weights(folder: Path, names: set[str], written: Collection[str]) -> set[str]:
    """The weights of a folder that has none under a standard name."""
    indexes = {name for name in names if name.endswith(f"{SUFFIX}.index.json")}
    if len(indexes) == 1:
        return indexes | _listed_shards(folder, indexes)
    files = {name for name in names if name.endswith(SUFFIX) and name not in _ADAPTER_WEIGHTS}
    # An earlier run wrote these, if a model's config or the new run names them too.
    has_model_config = bool(_MODEL_KEYS & _read_object(folder / "config.json").keys())
    if (same := files.intersection(written)) and (has_model_config or len(files) == 1):
        return same
    series = {re.sub(r"-\d+-of-\d+", "", name) for name in files}
    return files if has_model_config and len(series) == 1 and "lora" not in min(series).lower() else set()


def _listed_shards(folder: Path, indexes: Iterable[str]) -> set[str]:
    listed: set[str] = set()
    for index in indexes:
        if isinstance(weight_map := _read_object(folder / index).get("weight_map"), dict):
            listed.update(name for name in weight_map.values() if isinstance(name, str) and is_weights(name))
    return {name for name in _real_paths(folder, listed) if not (folder / name).is_dir()}


def _configs(folder: Path, names: set[str]) -> set[str]:
    configs = names & _CONFIGS
    # Training scripts save their own settings under this name too.
    if "params.json" in names:
        has_mistral_weights = any(name.startswith("consolidated") for name in names)
        if has_mistral_weights or _MISTRAL_KEYS & _read_object(folder / "params.json").keys():
            configs.add("params.json")
    return configs


def _real_paths(folder: Path, names: Iterable[str]) -> set[str]:
    """Those of the names that exist inside the folder, and are not reached through a link or by `..`."""
    paths = (folder / name for name in names)
    existing = (path for path in paths if os.path.lexists(path) and folder in path.parents and ".." not in path.parts)
    return {path.relative_to(folder).as_posix() for path in existing if path.parent.resolve() == path.parent}


def _read_object(path: Path) -> dict[str, Any]:
    """Empty if the file is missing or damaged: a broken checkpoint can be replaced too."""
    if not path.is_file() or path.stat().st_size > _LARGEST_JSON:
        return {}
    try:
        value = json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}
