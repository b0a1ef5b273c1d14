"""One model's files: its shards' headers, its config, and what lies beside them."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from narrowcast._checkpoint.containers.base import Entry, Header
from narrowcast._checkpoint.containers.gguf import GgufHeader
from narrowcast._checkpoint.containers.reading import read_header
from narrowcast._checkpoint.disk.stamps import Stamp
from narrowcast._checkpoint.disk.user_input import shortened
from narrowcast._checkpoint.sources.folders import Folder
from narrowcast._checkpoint.sources.location import Origin
from narrowcast._checkpoint.sources.markers import described_in, embedded_quantization, find_quantization
from narrowcast._checkpoint.sources.side_files import (
    CONFIG_FILE,
    MISTRAL_CONFIG_FILE,
    sort_side_files,
)
from narrowcast._checkpoint.sources.weight_files import MISTRAL_STEM, SHARD_NUMBERS, SUFFIX, WeightFiles, split_variant
from narrowcast._errors import CheckpointError


@dataclass(frozen=True)
class Source:
    path: Path
    """A file or a folder, absolute so that other machines find it."""
    shards: dict[str, Header]
    """By their paths within the folder."""
    config: dict[str, Any] | None
    quantization: dict[str, Any]
    """The description of the layout, from wherever this checkpoint keeps it. Empty if there is none."""
    index_name: str | None = None
    entries: dict[str, Entry] = field(default_factory=dict)
    origin: Origin = field(default_factory=Origin)
    config_name: str = CONFIG_FILE
    folder: Folder | None = None
    """None for a lone file."""
    document_stamps: list[Stamp] = field(default_factory=list)
    """The versions of the config, the index and whatever else was read to understand the shards."""

    def __post_init__(self) -> None:
        for header in self.shards.values():
            for entry in header.entries:
                if (other := self.entries.setdefault(entry.name, entry)) is not entry:
                    are_variants = self.origin.variant is None and split_variant(Path(other.path).name)[1]
                    advice = ": choose one with --variant" if are_variants else ""
                    raise entry.fault(f"is also in {other.path}{advice}")

    def fault(self, problem: str) -> CheckpointError:
        return CheckpointError(f"{self.path} {problem}")

    def output_name(self, name: str) -> str:
        """The name of a shard or the index in a converted copy, which is no variant of anything."""
        return split_variant(name)[0] if self.origin.variant else name

    def side_files(self) -> tuple[list[str], list[str]]:
        """As `other_files`, but judged by names alone, so that it can say what to download."""
        rewritten = [*self.shards, self.config_name, *([self.index_name] if self.index_name else [])]
        return sort_side_files(self.folder.all_files() if self.folder else (), rewritten)

    def other_files(self) -> tuple[list[str], list[str]]:
        """The files beside the weights: those to copy, and those to leave out."""
        return self.folder.divide(*self.side_files()) if self.folder else ([], [])


def open_file(header: Header) -> Source:
    path = Path(header.path)
    beside = Folder(path.parent)
    # Only a file with a model's standard name is surely the one that the config beside it describes.
    stem = SHARD_NUMBERS.sub("", path.name).removesuffix(SUFFIX)
    config_name = _config_name(beside, [path.name])
    config = None
    if stem == "model" or config_name == MISTRAL_CONFIG_FILE:
        config = beside.read_optional(config_name)
        quantization = find_quantization(beside, config, [header])
    elif stem == "diffusion_pytorch_model":
        quantization = find_quantization(beside, beside.read_optional(config_name), [header])
    else:
        quantization = embedded_quantization([header])
    origin = Origin(local_name=path.name)
    return Source(
        path,
        {path.name: header},
        config,
        quantization,
        origin=origin,
        config_name=config_name,
        document_stamps=beside.stamps,
    )


def open_folder(folder: Folder, weights: WeightFiles, origin: Origin) -> Source:
    listed = weights.listed(folder)
    config_name = _config_name(folder, list(listed))
    config = folder.read_optional(config_name)
    folder.fetch(listed)
    shards = {}
    for name, tensors in sorted(listed.items()):
        path = folder.path / name
        if not path.is_file():
            raise CheckpointError(f"the shard {path} is missing")
        shards[name] = read_header(str(path))
        if isinstance(shards[name], GgufHeader):
            raise CheckpointError(f"{path} is a GGUF file, whatever its name says: give that file as the source")
        if absent := set(tensors).difference(entry.name for entry in shards[name].entries):
            raise CheckpointError(f"{path} lacks the tensor {shortened(min(absent))}, which the index puts there")
    return Source(
        folder.path,
        shards,
        config,
        find_quantization(folder, config, list(shards.values())),
        weights.index,
        origin=replace(origin, variant=weights.variant),
        config_name=config_name,
        folder=folder,
        document_stamps=folder.stamps,
    )


def _config_name(folder: Folder, shards: list[str]) -> str:
    is_mistral = all(re.match(rf"{MISTRAL_STEM}[.-]", name) for name in shards) and folder.has(MISTRAL_CONFIG_FILE)
    if not is_mistral:
        return CONFIG_FILE
    # narrowcast 0.1.0 copied params.json as it was, and described its output in a config.json.
    if _describes_layout(folder, CONFIG_FILE) and not _describes_layout(folder, MISTRAL_CONFIG_FILE):
        return CONFIG_FILE
    return MISTRAL_CONFIG_FILE


def _describes_layout(folder: Folder, config_name: str) -> bool:
    return any(described_in(folder.read_optional(config_name), str(folder)))
