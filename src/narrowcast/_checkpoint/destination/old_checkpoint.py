"""Which files of a folder make up its checkpoint. A doubtful file is taken to be the user's own."""

import os
import re
from collections.abc import Collection, Iterable
from pathlib import Path, PurePosixPath
from typing import Any

from narrowcast._checkpoint.disk.json_documents import LARGEST_INDEX, read_object
from narrowcast._checkpoint.sources.markers import MARKER_FILES, MODELOPT_FILE
from narrowcast._checkpoint.sources.side_files import (
    ADAPTER_CONFIG_FILE,
    ADAPTER_FILE,
    CONFIG_FILE,
    MISTRAL_CONFIG_FILE,
    PIPELINE_INDEX_FILES,
)
from narrowcast._checkpoint.sources.weight_files import (
    INDEX_SUFFIX,
    MISTRAL_STEM,
    SHARD_NUMBERS,
    SUFFIX,
    SUFFIX_PATTERN,
    USUAL_VARIANT,
    is_index,
    is_weights,
)
from narrowcast._errors import CheckpointError

# `model.backup.safetensors` and `model.5000.safetensors`, a training step's, are more likely the user's own.
_VARIANT = rf"(\.{USUAL_VARIANT})?"
_SERIES = rf"{_VARIANT}({SUFFIX_PATTERN})?([-_.]\d+-of-\d+)?{_VARIANT}"
_INDEX = rf"(\.index{_VARIANT}\.json)?"

# The names that loaders look for, with their shards, variants and indexes.
_MODEL_FILE = re.compile(
    rf"((model|pytorch_model|diffusion_pytorch_model){_SERIES}{SUFFIX_PATTERN}"
    rf"|(pytorch_model|diffusion_pytorch_model){_SERIES}\.bin"
    rf"|(flax_model|diffusion_flax_model){_SERIES}\.msgpack"
    rf"|consolidated(\.\d\d)?{_SERIES}({SUFFIX_PATTERN}|\.pth?)"
    rf"|tf_model{_SERIES}\.h5){_INDEX}"
)
_ADAPTER_WEIGHTS = {ADAPTER_FILE, "adapter_model.bin"}
_CONFIGS = {CONFIG_FILE, MODELOPT_FILE, *MARKER_FILES}
_MODEL_KEYS = {"model_type", "architectures", "_class_name", "quantization_config"}
_MISTRAL_KEYS = {"dim", "n_layers", "quantization", "quantization_config"}


def checkpoint_files(folder: Path, written: Collection[str]) -> set[str]:
    """The weights, indexes and configs, by their paths in the folder. Empty if its top level has no checkpoint.

    `written` has the paths that the new checkpoint will take.
    """
    names = _file_names(folder)
    components = {str(path.parent) for path in map(PurePosixPath, written) if _MODEL_FILE.fullmatch(path.name)}
    weights = _model_weights(folder, names)
    if pipeline_indexes := names.intersection(PIPELINE_INDEX_FILES):
        for index in pipeline_indexes:
            components.update(_read_or_empty(folder / index))
        found = pipeline_indexes | weights | _configs(folder, names)
    elif weights := weights or _oddly_named_weights(folder, names, written):
        found = weights | _configs(folder, names)
    elif weights := names & _ADAPTER_WEIGHTS:
        # Beside a model an adapter is an extra. Alone, it is the checkpoint.
        found = weights | (names & {ADAPTER_CONFIG_FILE})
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
    indexes = {name for name in names if name.endswith(INDEX_SUFFIX)}
    if len(indexes) == 1:
        return indexes | _listed_shards(folder, indexes)
    files = {name for name in names if name.endswith(SUFFIX) and name not in _ADAPTER_WEIGHTS}
    # An earlier run wrote these, if a model's config or the new run names them too.
    has_model_config = bool(_MODEL_KEYS & _read_or_empty(folder / CONFIG_FILE).keys())
    if (same := files.intersection(written)) and (has_model_config or len(files) == 1):
        return same
    series = {SHARD_NUMBERS.sub("", name) for name in files}
    is_one_model = len(series) == 1 and not any("lora" in name.lower() for name in series)
    return files if has_model_config and is_one_model else set()


def _listed_shards(folder: Path, indexes: Iterable[str]) -> set[str]:
    listed: set[str] = set()
    for index in indexes:
        if isinstance(weight_map := _read_or_empty(folder / index).get("weight_map"), dict):
            listed.update(name for name in weight_map.values() if isinstance(name, str) and is_weights(name))
    return {name for name in _real_paths(folder, listed) if not (folder / name).is_dir()}


def _configs(folder: Path, names: set[str]) -> set[str]:
    configs = names & _CONFIGS
    # Training scripts save their own settings under this name too.
    if MISTRAL_CONFIG_FILE in names:
        has_mistral_weights = any(name.startswith(MISTRAL_STEM) for name in names)
        if has_mistral_weights or _MISTRAL_KEYS & _read_or_empty(folder / MISTRAL_CONFIG_FILE).keys():
            configs.add(MISTRAL_CONFIG_FILE)
    return configs


def _real_paths(folder: Path, names: Iterable[str]) -> set[str]:
    """Those of the names that exist inside the folder, and are not reached through a link or by `..`."""
    paths = (folder / name for name in names)
    existing = (path for path in paths if os.path.lexists(path) and folder in path.parents and ".." not in path.parts)
    return {path.relative_to(folder).as_posix() for path in existing if path.parent.resolve() == path.parent}


def _read_or_empty(path: Path) -> dict[str, Any]:
    """Empty if the file is missing or damaged: a broken checkpoint can be replaced too."""
    try:
        return read_object(path, LARGEST_INDEX)
    except CheckpointError:
        return {}
