"""A diffusers pipeline: a folder of several models, which are its components."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from narrowcast._checkpoint.sources.folders import Folder
from narrowcast._checkpoint.sources.location import Origin
from narrowcast._checkpoint.sources.side_files import (
    MODULAR_INDEX_FILE,
    PIPELINE_INDEX_FILES,
    PROVENANCE_FILE,
    is_unwanted,
)
from narrowcast._checkpoint.sources.source import Source, open_folder
from narrowcast._checkpoint.sources.weight_files import (
    WeightFiles,
    choose_weights,
    is_weights,
    no_weights_error,
    split_variant,
    variants_of,
)
from narrowcast._errors import CheckpointError


@dataclass(frozen=True)
class Pipeline:
    folder: Folder
    origin: Origin
    index: dict[str, Any]
    components: dict[str, Source]
    """Those that hold safetensors weights, by the names of their sub-folders."""
    copied_components: list[str]
    """The others: tokenizers, schedulers, and models whose weights cannot be read."""
    notes: list[str]
    """What the user must be told about the output."""

    @property
    def path(self) -> Path:
        return self.folder.path

    def side_files(self) -> tuple[list[str], list[str]]:
        """As `other_files`, but judged by names alone, so that it can say what to download."""
        by_component = {name: source.side_files() for name, source in self.components.items()}
        by_component |= {name: _sort_copied_component(self.folder.inner(name)) for name in self.copied_components}
        rest = [name for name in self.folder.all_files() if _top(name) not in (*by_component, PROVENANCE_FILE)]
        # Outside the components, weights are single-file copies or spare models, which no loader of the pipeline reads.
        spare = {_top(name) for name in rest if is_weights(name)}
        unwanted = [name for name in rest if _top(name) in spare or is_unwanted(name)]
        wanted = list(set(rest).difference(unwanted))
        for component, (kept, dropped) in by_component.items():
            wanted += (f"{component}/{name}" for name in kept)
            unwanted += (f"{component}/{name}" for name in dropped)
        return wanted, unwanted

    def other_files(self) -> tuple[list[str], list[str]]:
        """All but the shards, indexes and configs of `components`: the files to copy, and those to leave out."""
        return self.folder.divide(*self.side_files())


def open_pipeline(folder: Folder, origin: Origin, variant: str | None) -> Pipeline | None:
    """None if there is no index, or if the one model lies in the root, as in the earliest pipelines."""
    index_name = next(filter(folder.has, PIPELINE_INDEX_FILES), None)
    if not index_name:
        return None
    if not _has_inner_weights(folder):
        if not variants_of(folder):
            raise no_weights_error(folder, folder.all_files())
        # Other tools use the index's name too, so it is not read where no sub-folder could be a component.
        if not any("/" in name and is_weights(name) for name in folder.all_files()):
            return None
    index = folder.read(index_name)
    names = [name for name in sorted(folder.subfolders()) if _is_component(name, index)]
    chosen = _choose_weights(folder, names, variant)
    copied = [name for name in names if name not in chosen]
    unreadable = [f"{name}/{file}" for name in copied for file in folder.inner(name).all_files() if is_weights(file)]
    if not chosen:
        if unreadable:
            raise no_weights_error(folder, unreadable)
        return None
    notes = [
        f"{name} has no safetensors weights, so it is copied as it is, and not converted"
        for name in sorted(set(map(_top, unreadable)))
    ]
    if folder.has(MODULAR_INDEX_FILE):
        notes.append(f"{MODULAR_INDEX_FILE} still names the source's components: point it at the converted ones")
    components = {name: open_folder(folder.inner(name), chosen[name], origin.inner(name)) for name in chosen}
    return Pipeline(folder, replace(origin, variant=variant), index, components, copied, notes)


def _has_inner_weights(folder: Folder) -> bool:
    # A volume's `lost+found` cannot be listed.
    return any(variants_of(folder.inner(name)) for name in sorted(folder.subfolders() - {"lost+found"}))


def _is_component(name: str, index: dict[str, Any]) -> bool:
    """The index gives each component's library and class. A MultiControlNet goes on in `controlnet_1` and so on."""
    if name not in index:
        name = re.sub(r"_\d+$", "", name)
        return _class_name(index.get(name)).startswith("Multi")
    return bool(_class_name(index[name]))


def _class_name(entry: Any) -> str:
    return str(entry[1] or "") if isinstance(entry, list) and len(entry) > 1 else ""


def _choose_weights(folder: Folder, names: list[str], variant: str | None) -> dict[str, WeightFiles]:
    """As in diffusers, a component that lacks the variant gives its plain files."""
    present = {name: variants for name in names if (variants := variants_of(folder.inner(name)))}
    known = sorted({other for variants in present.values() for other in variants if other})
    if present and variant and variant not in known:
        raise CheckpointError(f"{folder} has no variant {variant} (it has {', '.join(known) or 'only plain files'})")
    chosen = {}
    for name, variants in present.items():
        falls_back = variant not in variants and None in variants
        chosen[name] = choose_weights(folder.inner(name), None if falls_back else variant)
    return chosen


def _sort_copied_component(folder: Folder) -> tuple[list[str], list[str]]:
    """Where there are plain PyTorch weights, those are what diffusers loads, and other forms of them are left out."""
    names = list(folder.all_files())
    loaded = [name for name in names if re.fullmatch(r"(diffusion_)?pytorch_model.*", name)]
    loaded = [name for name in loaded if not split_variant(name)[1]]
    unwanted = [name for name in names if loaded and name not in loaded and is_weights(name) and is_unwanted(name)]
    return [name for name in names if name not in unwanted], unwanted


def _top(name: str) -> str:
    return name.partition("/")[0]
