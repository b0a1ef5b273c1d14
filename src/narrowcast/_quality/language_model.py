"""A checkpoint as a causal language model: checking that it is one, and loading it with transformers' own code."""

import copy
import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub.errors import StrictDataclassError
from transformers.models.auto import modeling_auto

from narrowcast._checkpoint.convert.notes import warnings_into
from narrowcast._checkpoint.gguf.reading import as_hugging_face, check_decodable, read_any_checkpoint
from narrowcast._checkpoint.layouts.activations import WEIGHT_ONLY
from narrowcast._checkpoint.models.model import Model, ModelKind
from narrowcast._checkpoint.sources.diffusers_pipeline import Pipeline
from narrowcast._checkpoint.sources.gguf_files import GgufSource
from narrowcast._checkpoint.sources.side_files import CONFIG_FILE
from narrowcast._checkpoint.sources.source import Source
from narrowcast._checkpoint.vocabulary.from_gguf import tokenizer_files
from narrowcast._errors import CheckpointError
from narrowcast._modules.building import build, folder_of
from narrowcast._modules.packing import Module

_ONLY_CAUSAL = "evaluate and --calibrate take only causal language models"
_TOKENIZER_GLOBS = ("tokenizer.json", "*.model", "vocab.*", "tekken.json")


class LanguageModel:
    def __init__(self, source: Source | Pipeline, beside: "LanguageModel | None" = None) -> None:
        """Reads only headers. A lone file with no config takes that of the model `beside` it."""
        if isinstance(source, Pipeline):
            raise CheckpointError(f"{source.path} is a diffusers pipeline: {_ONLY_CAUSAL}")
        self._has_config_file = source.config is not None and not isinstance(source, GgufSource)
        if isinstance(source, GgufSource) and source.config is None:
            source = as_hugging_face(source)
        checkpoint = read_any_checkpoint(source)
        tensors = checkpoint.tensors
        check_decodable(tensors.values())
        if source.config is None and beside:
            source = replace(source, config=copy.deepcopy(beside.source.config))
        self.source: Source = source
        self.stored = Model(source, tensors)
        _check_causal(self.stored)
        lengths = self.stored.settings("max_position_embeddings", "n_positions", "max_seq_len")
        self.longest_run = min((length for length in lengths if type(length) is int and length > 1), default=None)
        scaled = [tensor for tensor in tensors.values() if tensor.scheme]
        declared = checkpoint.layout.activations(source, scaled) if checkpoint.layout else []
        self.declares_activations = any(each != WEIGHT_ONLY for each in declared)

    @property
    def dtype(self) -> Any:
        return getattr(torch, self.stored.format.name)

    def load(self) -> Module:
        """On the CPU. Quantized weights stay packed, and decode to float32, which loses nothing."""
        # A few vectors in float32, such as a router's bias, are no reason to hold all else so.
        matrices = [tensor for tensor in self.stored.tensors.values() if len(tensor.shape) > 1]
        dtype = self.dtype if all(each.format in (None, self.stored.format) for each in matrices) else torch.float32
        with self._folder(with_tokenizer=False) as folder:
            try:
                # Only the eager experts make one product for each expert, which is how we see their inputs.
                model = build(transformers, self.stored, dtype, folder, experts_implementation="eager")
            except (KeyError, StrictDataclassError) as error:
                cause = "it does not know" if isinstance(error, KeyError) else "it says:"
                words = " ".join(str(error).split())
                raise self.source.fault(f"has a config that transformers cannot use: {cause} {words}") from error
        return model.requires_grad_(False)

    @cached_property
    def tokenizer(self) -> Any:
        """Raises CheckpointError if there is none that transformers can load."""
        with self._folder(with_tokenizer=True) as folder:
            if not any(path for glob in _TOKENIZER_GLOBS for path in folder.glob(glob)):
                raise self.source.fault("has no tokenizer, and --text needs one")
            try:
                return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            except Exception as error:
                # The tokenizers library raises plain Exceptions.
                cause = str(error).strip().partition("\n")[0]
                raise self.source.fault(
                    f"has a tokenizer that transformers cannot load by itself, and --text needs one: {cause}"
                ) from error

    @cached_property
    def has_tokenizer(self) -> bool:
        try:
            return self.tokenizer is not None
        except CheckpointError:
            return False

    @property
    def opening(self) -> list[int]:
        """The token with which the model's texts start, if they do with any."""
        if not self.has_tokenizer:
            return []
        first = self.tokenizer("a").input_ids[:1]
        return list(first) if first == [self.tokenizer.bos_token_id] else []

    @contextmanager
    def _folder(self, with_tokenizer: bool) -> Iterator[Path]:
        """One from which transformers can read the config and the tokenizer."""
        source = self.source
        if self._has_config_file:
            yield folder_of(source)
            return
        documents = {CONFIG_FILE: source.config}
        if with_tokenizer and isinstance(source, GgufSource):
            with warnings_into([]):
                documents |= tokenizer_files(source.decoded_values)
        with tempfile.TemporaryDirectory() as name:
            for file, document in documents.items():
                path = Path(name, file)
                path.parent.mkdir(exist_ok=True)
                path.write_text(document if isinstance(document, str) else json.dumps(document), encoding="utf-8")
            yield Path(name)


def _check_causal(stored: Model) -> None:
    source = stored.source
    if stored.kind != ModelKind.TRANSFORMERS:
        raise source.fault(f"is {stored.kind.value}: {_ONLY_CAUSAL}, with transformers' config.json")
    has_own_code = bool(stored.settings("auto_map"))
    causal = {
        *modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values(),
        # These write text alone too, if they are given no image.
        *modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.values(),
    }
    is_known = stored.name in transformers.CONFIG_MAPPING
    if has_own_code and not (is_known and all(hasattr(transformers, name) for name in stored.classes)):
        raise source.fault(f"needs its own code for the model {stored.name}, and narrowcast never runs a model's code")
    if not is_known:
        raise source.fault(f"is of the type {stored.name}, which transformers {transformers.__version__} does not have")
    if stored.classes:
        # Some configs spell a class in the letter case that it once had, as LLaMAForCausalLM.
        is_causal = stored.classes[0].lower() in {name.lower() for name in causal}
    else:
        is_encoder = stored.name in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
        is_causal = stored.name in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and not is_encoder
    if not is_causal or (source.config or {}).get("is_encoder_decoder"):
        raise source.fault(f"is a {(stored.classes or [stored.name])[0]} model: {_ONLY_CAUSAL}")
