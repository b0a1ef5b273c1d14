"""Choosing, by their names, the files of a folder that hold its weights."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from narrowcast._checkpoint.containers.table import DEFAULT_CONTAINER, container_by_suffix
from narrowcast._checkpoint.containers.unreadable import UNREADABLE_SUFFIXES, unreadable_message
from narrowcast._checkpoint.disk.json_documents import LARGEST_INDEX
from narrowcast._checkpoint.disk.user_input import shortened
from narrowcast._checkpoint.sources.folders import Folder, inner_path
from narrowcast._errors import CheckpointError

SUFFIX = DEFAULT_CONTAINER.suffix
SUFFIX_PATTERN = re.escape(SUFFIX)
INDEX_SUFFIX = f"{SUFFIX}.index.json"
SHARD_NUMBERS = re.compile(rf"-(\d+)-of-(\d+)(?={SUFFIX_PATTERN}$)")
MISTRAL_STEM = "consolidated"

# In the order in which transformers, and then diffusers, look for them.
_STANDARD_NAMES = (
    *(f"model{SUFFIX}", f"model{INDEX_SUFFIX}"),
    *(f"diffusion_pytorch_model{INDEX_SUFFIX}", f"diffusion_pytorch_model{SUFFIX}"),
)

# Only these stems have variants, so `sd3.5_large.safetensors` is none. Nor is the middle of `model.00.safetensors`,
# or of Qwen's `model.safetensors-00001-of-00002.safetensors`.
_STEM = r"(?:model|(?:diffusion_)?pytorch_model)"
_NUMBERS = r"-\d+-of-\d+"
_VARIANT = rf"(?!{SUFFIX_PATTERN})\.(?!\d+[.-])(?P<variant>[^/]+?)"
_EXTENSION = rf"(?:{SUFFIX_PATTERN}|\.bin)"
_VARIANT_NAMES = [
    re.compile(rf"(?P<before>{before}){_VARIANT}(?P<after>{after})")
    for before, after in (
        (_STEM, rf"(?:{_NUMBERS})?{_EXTENSION}"),
        (rf"{_STEM}{_EXTENSION}\.index", r"\.json"),
        # Older releases of diffusers wrote these two.
        (rf"{_STEM}{_NUMBERS}", _EXTENSION),
        (rf"{_STEM}{_EXTENSION}", r"\.index\.json"),
    )
]

# Any word can be a variant, but only these surely are: `model.decoder.safetensors` may be half of the model.
USUAL_VARIANT = r"(?:b?f\d+|fp\d+\w*|b?float\d+\w*|int\d+|(?:non_?|no_)?ema)"

_TRAINING_STATE = ("training_args", "optimizer", "scheduler", "rng_state", "scaler")


@dataclass(frozen=True)
class WeightFiles:
    variant: str | None
    index: str | None = None
    shards: tuple[str, ...] = ()
    """Empty where there is an index to list them."""

    def listed(self, folder: Folder) -> dict[str, list[str]]:
        """Each shard, with the tensors that the index puts there."""
        return _read_index(folder, self.index) if self.index else {name: [] for name in self.shards}


def split_variant(name: str) -> tuple[str, str | None]:
    """A file's plain name, and its variant: `model.safetensors` and `fp16`, for `model.fp16.safetensors`."""
    for pattern in _VARIANT_NAMES:
        if match := pattern.fullmatch(name):
            return match["before"] + match["after"], match["variant"]
    return name, None


def is_usual_variant(variant: str | None) -> bool:
    """Variants can be joined, as in `non_ema.fp16`."""
    return variant is not None and all(re.fullmatch(USUAL_VARIANT, word) for word in variant.split("."))


def is_shard_or_index(name: str) -> bool:
    """Whether a file is a shard or an index, of any variant."""
    return split_variant(name)[0].endswith((SUFFIX, INDEX_SUFFIX))


def is_weights(name: str) -> bool:
    """Whether a file holds or lists weights, in any format."""
    plain = split_variant(name.rpartition("/")[2])[0].removesuffix(".index.json")
    return bool(container_by_suffix(plain)) or plain.endswith(UNREADABLE_SUFFIXES)


def is_index(name: str) -> bool:
    """Whether a file lists shards, in any format."""
    return ".index." in name and name.endswith(".json")


def variants_of(folder: Folder) -> dict[str | None, dict[str, str]]:
    """The shards and indexes of each variant, by their plain names. The plain files are under None."""
    variants: dict[str | None, dict[str, str]] = {}
    for name in sorted(folder.top_files()):
        if is_shard_or_index(name) and not name.startswith("."):
            plain, variant = split_variant(name)
            variants.setdefault(variant, {})[plain] = name
    # Beside variants of the model, a stray file is not the model's plain form.
    if any(map(is_usual_variant, variants)) and not any(map(_is_model_file, variants.get(None, ()))):
        variants.pop(None, None)
    return variants


def choose_weights(folder: Folder, variant: str | None) -> WeightFiles:
    variants = variants_of(folder)
    if not variants:
        raise no_weights_error(folder, folder.all_files())
    if variant is None and _are_one_model(variants):
        variants = {None: {name: name for files in variants.values() for name in files.values()}}
    if variant is None and None not in variants:
        if len(variants) > 1:
            raise CheckpointError(f"{folder} has the variants {_named(variants)}: choose one with --variant")
        (variant,) = variants
    if variant not in variants:
        raise CheckpointError(f"{folder} has no variant {variant} (it has {_named(variants) or 'only plain files'})")
    files = variants[variant]
    chosen = _preferred(folder, files)
    if chosen[0].endswith(INDEX_SUFFIX):
        return WeightFiles(variant, index=files[chosen[0]])
    _check_series(folder, chosen, variant)
    return WeightFiles(variant, shards=tuple(files[name] for name in chosen))


def no_weights_error(folder: Folder, files: Iterable[str]) -> CheckpointError:
    """The error for a folder with nothing to read, which says what it has instead."""
    names = sorted(files, key=lambda name: (name.count("/"), name))
    start = f"{folder} holds no {SUFFIX} file"
    if inner := sorted({name.rpartition("/")[0] for name in names if container_by_suffix(name)} - {""}):
        return CheckpointError(f"{start}: give one of its folders with --subfolder ({', '.join(inner[:10])})")
    for name in names:
        if not name.startswith(_TRAINING_STATE) and (message := unreadable_message(name)):
            return CheckpointError(f"{start}: {message}")
    return CheckpointError(f"{start}, and no GGUF file")


def _are_one_model(variants: dict[str | None, dict[str, str]]) -> bool:
    """Whether files that are named like variants make up one model, as `model.encoder` and `model.decoder` do."""
    has_plain_model = any(map(_is_model_file, variants.get(None, ())))
    has_index = any(is_index(name) for files in variants.values() for name in files)
    return len(variants) > 1 and not (has_plain_model or has_index or any(map(is_usual_variant, variants)))


def _named(variants: Iterable[str | None]) -> str:
    return ", ".join(sorted(filter(None, variants)))


def _is_model_file(name: str) -> bool:
    return name.endswith(INDEX_SUFFIX) or SHARD_NUMBERS.sub("", name) in _STANDARD_NAMES


def _preferred(folder: Folder, names: Collection[str]) -> list[str]:
    """One index, or else the shards."""
    for name in _STANDARD_NAMES:
        if name in names:
            return [name]
    # Some models hold their weights twice, and Mistral's form is then the one that transformers does not read.
    mistral = [name for name in names if name.startswith(MISTRAL_STEM)]
    others = [name for name in names if name not in mistral]
    candidates = others if any(map(_is_model_file, others)) or not mistral else mistral
    indexes = [name for name in candidates if name.endswith(INDEX_SUFFIX)]
    if len(indexes) > 1:
        raise CheckpointError(f"{folder} has several indexes, {indexes[0]} and {indexes[1]}: keep one")
    return indexes or candidates


def _check_series(folder: Folder, names: Iterable[str], variant: str | None) -> None:
    series = defaultdict(set)
    for name in names:
        if match := SHARD_NUMBERS.search(name):
            series[name[: match.start()], len(match[1]), match[2]].add(int(match[1]))
    for (stem, digits, count), numbers in series.items():
        first = 0 if 0 in numbers else 1
        for number in range(first, first + int(count)):
            if number not in numbers:
                start = f"{stem}.{variant}" if variant else stem
                raise CheckpointError(f"the shard {folder}/{start}-{number:0{digits}}-of-{count}{SUFFIX} is missing")


def _read_index(folder: Folder, index: str) -> dict[str, list[str]]:
    weight_map = folder.read(index, LARGEST_INDEX).get("weight_map")
    if not weight_map or not isinstance(weight_map, dict) or not all(type(v) is str for v in weight_map.values()):
        raise CheckpointError(f"{folder.path / index} has no weight_map from tensor names to file names")
    listed = defaultdict(list)
    for tensor, shard in weight_map.items():
        listed[shard].append(tensor)
    shards: dict[str, list[str]] = defaultdict(list)
    for shard, tensors in listed.items():
        name = inner_path(shard)
        if name is None:
            raise CheckpointError(f"{folder.path / index} points outside its folder, to {shortened(shard)}")
        if not folder.has(name):
            raise CheckpointError(f"the shard {folder}/{shortened(name)} is missing")
        shards[name] += tensors
    return shards
