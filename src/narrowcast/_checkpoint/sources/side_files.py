"""Which of the files beside a model's weights belong with a converted copy of it."""

from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from pathlib import PurePosixPath

from narrowcast._checkpoint.sources.markers import MARKER_FILES, MODELOPT_FILE
from narrowcast._checkpoint.sources.weight_files import (
    MISTRAL_STEM,
    SUFFIX,
    is_shard_or_index,
    is_usual_variant,
    is_weights,
    split_variant,
)

CONFIG_FILE = "config.json"
MISTRAL_CONFIG_FILE = "params.json"
ADAPTER_CONFIG_FILE = "adapter_config.json"
ADAPTER_FILE = f"adapter_model{SUFFIX}"
MODULAR_INDEX_FILE = "modular_model_index.json"
PIPELINE_INDEX_FILES = ("model_index.json", MODULAR_INDEX_FILE)
PROVENANCE_FILE = "narrowcast.json"
CARD_FILE = "README.md"

# The same weights for other runtimes, and what training leaves behind. A copy would not match the new checkpoint.
_NOT_WANTED = (
    *("pytorch_model*", "tf_model*", "flax_model*", "rust_model*", "consolidated*.pth", "model.pt", "optimizer.*"),
    *("diffusion_pytorch_model*", "diffusion_flax_model*", "openvino_model*"),
    *("*.onnx", "*.onnx_data", "*.gguf", "*.tflite", "*.ckpt", "*.nemo"),
    *("original/*", "metal/*", "onnx/*", "openvino/*", "coreml/*", "runs/*", "checkpoint-*/*"),
)
# What describes the source's quantization, or how it was made.
_STALE = (MODELOPT_FILE, *MARKER_FILES, "recipe.yaml", "quant_log.csv", "modelopt_state.pth", "angelslim_config.json")
# Folders with the name of a file that every conversion writes.
_IN_THE_WAY = (f"{CARD_FILE}/", f"{PROVENANCE_FILE}/")
_PREFERRED_BY_LOADERS = (f"model{SUFFIX}", f"diffusion_pytorch_model{SUFFIX}", ADAPTER_FILE)


def is_unwanted(name: str) -> bool:
    return name in _STALE or name.startswith(_IN_THE_WAY) or any(fnmatchcase(name, pattern) for pattern in _NOT_WANTED)


def sort_side_files(files: Iterable[str], rewritten: Collection[str]) -> tuple[list[str], list[str]]:
    """The files that are wanted and those that are not, apart from the model's own shards, index and config."""
    present = set(files)
    names = present - {*rewritten, PROVENANCE_FILE}
    unwanted = {name for name in names if is_unwanted(name) or _is_other_weights(name, present, rewritten)}
    # A config goes where its weights go.
    if MISTRAL_CONFIG_FILE in rewritten:
        unwanted.add(CONFIG_FILE)
    elif any(name.startswith(MISTRAL_STEM) for name in unwanted):
        unwanted.add(MISTRAL_CONFIG_FILE)
    if ADAPTER_FILE in unwanted:
        unwanted.add(ADAPTER_CONFIG_FILE)
    return sorted(names - unwanted), sorted(names & unwanted)


def _is_other_weights(name: str, present: Collection[str], rewritten: Collection[str]) -> bool:
    """A sub-folder's own weights are wanted, as a sentence-transformers model needs them, but in one form only."""
    if "/" not in name and is_shard_or_index(name):
        return True
    if not is_weights(name):
        return False
    path = PurePosixPath(name)
    plain_name, variant = split_variant(path.name)
    if variant and not is_usual_variant(variant):
        return False
    plain = path.with_name(plain_name)
    if variant and str(plain) in present:
        return True
    twin = plain.with_name(f"model{SUFFIX}") if plain.name == "pytorch_model.bin" else plain.with_suffix(SUFFIX)
    # Loaders prefer safetensors under the standard names. Under any other, a model's own code may ask for either file.
    replacements = present if twin.name in _PREFERRED_BY_LOADERS else rewritten
    return twin != path and str(twin) in replacements
