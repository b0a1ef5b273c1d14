"""A GGUF model as a source: one file, or the several into which it was split."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from narrowcast._checkpoint.containers.gguf import GGUF, GgufHeader
from narrowcast._checkpoint.containers.gguf_values import Encoded, PlainValue, Value
from narrowcast._checkpoint.containers.reading import read_header
from narrowcast._checkpoint.sources.folders import Folder
from narrowcast._checkpoint.sources.location import Origin
from narrowcast._checkpoint.sources.source import Source
from narrowcast._checkpoint.sources.weight_files import is_weights, variants_of
from narrowcast._errors import CheckpointError

_SPLIT_NAME = re.compile(r"-\d{5}-of-(?P<count>\d{5})\.gguf$")
_COUNT, _NUMBER, _TENSORS = "split.count", "split.no", "split.tensors.count"
# What repositories keep beside a model: its vision tower, and the statistics with which it was quantized.
_COMPANIONS = ("mmproj", "imatrix")
_MOST_LISTED = 30


@dataclass(frozen=True)
class GgufSource(Source):
    values: dict[str, Value] = field(default_factory=dict)
    """The metadata, without what describes the split."""

    @property
    def decoded_values(self) -> dict[str, PlainValue]:
        """Without those that are kept as the bytes they were stored as."""
        return {key: value for key, value in self.values.items() if not isinstance(value, Encoded)}


def open_gguf(header: GgufHeader, origin: Origin) -> GgufSource:
    """Any file of a split model stands for them all."""
    headers = _split_headers(header) if (_integer(header, _COUNT) or 0) > 1 else [header]
    values = {key: value for key, value in headers[0].values.items() if key not in (_COUNT, _NUMBER, _TENSORS)}
    shards = {Path(each.path).name: each for each in headers}
    return GgufSource(Path(header.path), dict(shards), None, {}, origin=origin, values=values)


def _integer(header: GgufHeader, key: str) -> int | None:
    value = header.values.get(key)
    return int(value) if isinstance(value, np.integer) else None


def _split_headers(given: GgufHeader) -> list[GgufHeader]:
    count, match = _integer(given, _COUNT), _SPLIT_NAME.search(given.path)
    if not match or int(match["count"]) != count:
        raise CheckpointError(
            f"{given.path} is one of {count} files, whose names must end as -00001-of-{count:05}.gguf"
        )
    headers = []
    for number in range(int(match["count"])):
        path = f"{given.path[: match.start()]}-{number + 1:05}-of-{match['count']}.gguf"
        if not Path(path).is_file():
            raise CheckpointError(f"the shard {path} is missing")
        header = given if path == given.path else read_header(path)
        if not isinstance(header, GgufHeader) or (_integer(header, _NUMBER), _integer(header, _COUNT)) != (
            number,
            count,
        ):
            raise CheckpointError(f"{path} is not file {number + 1} of {count} of a split GGUF model")
        headers.append(header)
    found, expected = sum(len(header.entries) for header in headers), _integer(headers[0], _TENSORS)
    if expected not in (None, found):
        raise CheckpointError(f"{headers[0].path} is of a model with {expected} tensors, but its files hold {found}")
    return headers


def open_gguf_folder(folder: Folder, origin: Origin, variant: str | None) -> GgufSource | None:
    """The folder's GGUF model, if one is meant. Among several, `variant` is a name or its end, such as Q4_K_M."""
    models: dict[str, list[str]] = {}
    for name in sorted(folder.top_files()):
        if name.endswith(GGUF.suffix) and not name.startswith("."):
            models.setdefault(_stem(name), []).append(name)
    chosen = _chosen(models, variant)
    # GGUF files beside a model's own weights are copies, and most are quantized. Only --variant asks for one.
    is_asked_for = variant and chosen and variant not in variants_of(folder)
    if not models or (_has_other_weights(folder) and not is_asked_for):
        return None
    if len(chosen) != 1:
        listed = ", ".join((chosen or list(models))[:_MOST_LISTED])
        problem = "has several GGUF models" if chosen else f"has no GGUF model whose name ends in {variant}"
        raise CheckpointError(f"{folder} {problem}: choose one of {listed} with --variant")
    files = models[chosen[0]]
    folder.fetch(files)
    header = read_header(str(folder.path / files[0]))
    if not isinstance(header, GgufHeader):
        raise CheckpointError(f"{header.path} is no GGUF file")
    return open_gguf(header, replace(origin, variant=variant))


def _has_other_weights(folder: Folder) -> bool:
    pickles = (name for name in folder.top_files() if name.startswith("pytorch_model") and is_weights(name))
    return bool(variants_of(folder)) or any(not name.endswith(GGUF.suffix) for name in pickles)


def _chosen(stems: Collection[str], variant: str | None) -> list[str]:
    matching = list(stems)
    if variant:
        ending = _stem(variant)
        if ending in stems:
            return [ending]
        matching = [stem for stem in stems if re.search(rf"(^|[-._]){re.escape(ending)}$", stem, re.IGNORECASE)]
    models = [stem for stem in matching if not any(word in stem.lower() for word in _COMPANIONS)]
    return models or matching


def _stem(name: str) -> str:
    """What all the files of one model are called."""
    return _SPLIT_NAME.sub("", name).removesuffix(GGUF.suffix)
