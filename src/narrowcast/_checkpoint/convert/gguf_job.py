"""Planning a conversion to a GGUF file. It is then written and reported as any other job is."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from narrowcast._checkpoint.containers.gguf import GGUF
from narrowcast._checkpoint.containers.gguf_values import Value, encoded
from narrowcast._checkpoint.convert.assignment import Assignment
from narrowcast._checkpoint.convert.component import Component
from narrowcast._checkpoint.convert.encodings import Encoding
from narrowcast._checkpoint.convert.gguf_choice import TypeChoice, chosen_mix
from narrowcast._checkpoint.convert.gguf_contents import Contents, contents_of
from narrowcast._checkpoint.convert.gguf_request import encoding_of
from narrowcast._checkpoint.convert.gguf_transfers import input_scale_transfers, weight_transfer
from narrowcast._checkpoint.convert.job import Job
from narrowcast._checkpoint.convert.plan import FilePlan
from narrowcast._checkpoint.convert.recipes import Recipe
from narrowcast._checkpoint.convert.request import Request
from narrowcast._checkpoint.convert.shard import Shard
from narrowcast._checkpoint.convert.transfer import Transfer
from narrowcast._checkpoint.disk.stamps import Stamp
from narrowcast._checkpoint.gguf.metadata import EMBEDDING, architecture_of, file_kind
from narrowcast._checkpoint.gguf.mixes import MIXES, ignores_tensor_scale
from narrowcast._checkpoint.gguf.reading import GGUF_LAYOUT
from narrowcast._checkpoint.layouts.activations import WEIGHT_ONLY, Attention
from narrowcast._checkpoint.layouts.outcome import Group, Outcome
from narrowcast._checkpoint.models.model import ModelKind
from narrowcast._checkpoint.runtimes import llama_cpp
from narrowcast._checkpoint.runtimes.llama_cpp import LLAMA_CPP
from narrowcast._checkpoint.runtimes.records import Verdict
from narrowcast._checkpoint.runtimes.table import RUNTIMES
from narrowcast._checkpoint.sources.diffusers_pipeline import Pipeline
from narrowcast._checkpoint.sources.source import Source
from narrowcast._checkpoint.vocabulary.records import MODEL as TOKENIZER_MODEL
from narrowcast._errors import CheckpointError

_QUANTIZATION_VERSION = 2
_IMPORTANCE_KEYS = "quantize.imatrix."


@dataclass(frozen=True, kw_only=True)
class GgufJob(Job):
    mix: str
    file_kind: str
    tokenizer_stamps: list[Stamp]

    @property
    def encoding(self) -> Encoding:
        return self.plans[0].assignment.recipe.encoding

    @property
    def target(self) -> str:
        return self.mix

    def load_lines(self, path: str) -> dict[str, str]:
        return {LLAMA_CPP.name: llama_cpp.load_line(path, self.file_kind)}

    def stamps(self) -> list[Stamp]:
        return [*super().stamps(), *self.tokenizer_stamps]


def plan_gguf_job(source: Source | Pipeline, request: Request) -> GgufJob:
    if isinstance(source, Pipeline):
        raise CheckpointError(f"{source.path} is a diffusers pipeline, and GGUF holds one model: give a folder as DST")
    component = Component("", source)
    if component.model.kind == ModelKind.ADAPTER and not component.is_gguf:
        raise CheckpointError(
            f"{source.path} is an adapter: merge it into its base model, or use llama.cpp's convert_lora_to_gguf.py"
        )
    contents = contents_of(component)
    mix = chosen_mix(request, contents)
    choice = TypeChoice(component, request, contents, mix)
    if component.is_gguf and not choice.types:
        raise CheckpointError(f"{source.path} has nothing to convert: {_why_nothing(request, contents)}")
    weights = [weight_transfer(tensor, placement, choice, request) for tensor, placement in contents.tensors]
    scales = [] if request.activations else list(input_scale_transfers(component, contents, weights))
    recipe = Recipe(request, encoding_of(MIXES[mix].type), None, "none")
    moved = list(choice.moved_together)
    assignment = Assignment(
        recipe, weights, _outcome(component, weights), len(choice.types), choice.not_quantized, moved
    )
    shard = Shard(f"model{GGUF.suffix}", GGUF, weights + scales, _metadata(contents, mix, weights))
    plan = FilePlan(component, assignment, shard.transfers, [shard], {}, None)
    architecture = architecture_of(contents.metadata)
    notes = [*contents.notes, *_notes(choice, weights)]
    other_types = (name for name, type in choice.types.items() if type != "nvfp4")
    if mix == "nvfp4" and any(ignores_tensor_scale(name, architecture) for name in other_types):
        notes.append(llama_cpp.spared_layers_note(architecture))
    is_whole_model = EMBEDDING in contents.shapes and TOKENIZER_MODEL in contents.metadata
    verdicts = {
        name: llama_cpp.gguf_verdict(runtime, architecture, is_whole_model) for name, runtime in RUNTIMES.items()
    }
    if doubt := _tensor_scale_doubt(contents, choice, weights):
        if request.runtime:
            raise CheckpointError(f"{doubt.reason} (or leave out --for, to write it all the same)")
        notes.append(doubt.reason)
        verdicts[LLAMA_CPP.name] = doubt
    return GgufJob(
        source,
        request,
        [plan],
        verdicts,
        [],
        [],
        True,
        notes=notes,
        mix=mix,
        file_kind=file_kind(contents.metadata),
        tokenizer_stamps=contents.stamps,
    )


def _tensor_scale_doubt(contents: Contents, choice: TypeChoice, weights: list[Transfer]) -> Verdict | None:
    scaled = [
        placement.slots[0].name
        for (_, placement), transfer in zip(contents.tensors, weights, strict=True)
        if "tensor_scale" in transfer.output.pieces[0].parts
    ]
    return llama_cpp.tensor_scale_doubt(architecture_of(contents.metadata), scaled, choice.newly_scaled)


def _why_nothing(request: Request, contents: Contents) -> str:
    if request.globs:
        return "--only, --set and --skip leave no matrix"
    if any(len(shape) > 1 for shape in contents.shapes.values()):
        return "no matrix is named as llama.cpp's weights are; choose some with --only, such as --only '*'"
    return "it holds no matrix"


def _outcome(component: Component, transfers: list[Transfer]) -> Outcome:
    by_scheme = defaultdict(list)
    for transfer in transfers:
        by_scheme[transfer.output.scheme].append(transfer.output)
    return Outcome(
        model=component.model,
        fusion=component.fusion,
        unquantized_layers=component.unquantized_layers,
        layout=GGUF_LAYOUT.name,
        groups=[Group(scheme, WEIGHT_ONLY, tensors) for scheme, tensors in by_scheme.items() if scheme],
        unscaled=by_scheme[None],
        attention=Attention(),
        split_scales=[],
        is_lone_file=True,
    )


def _metadata(contents: Contents, mix: str, transfers: list[Transfer]) -> dict[str, Value]:
    values: dict[str, Value] = dict(contents.metadata)
    if not any(transfer.output.scheme and transfer.action != "quantize" for transfer in transfers):
        values = {key: value for key, value in values.items() if not key.startswith(_IMPORTANCE_KEYS)}
    values["general.quantization_version"] = np.uint32(_QUANTIZATION_VERSION)
    values["general.file_type"] = np.uint32(MIXES[mix].file_type)
    # A shard's fingerprint is taken from its `repr`, which would abridge an array.
    return {key: encoded(value) if isinstance(value, list | np.ndarray) else value for key, value in values.items()}


def _notes(choice: TypeChoice, transfers: list[Transfer]) -> Iterator[str]:
    if choice.fallbacks:
        changes = sorted({f"{choice.types[name]} for {wanted}" for name, wanted in choice.fallbacks.items()})
        yield (
            f"the rows of {_tensors(len(choice.fallbacks))} are no whole number of blocks, "
            f"so larger types stand in: {', '.join(changes)}"
        )
    if count := sum(1 for transfer in transfers if transfer.action == "quantize" and transfer.source.scheme):
        yield f"the source has {_tensors(count)} quantized already, so errors add up: the original would give less"


def _tensors(count: int) -> str:
    return "1 tensor" if count == 1 else f"{count} tensors"
