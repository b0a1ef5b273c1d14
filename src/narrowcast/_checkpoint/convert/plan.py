"""Deciding, from headers alone, what becomes of every tensor and file of one model."""

import copy
import json
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from narrowcast._checkpoint.containers.base import Container, Header
from narrowcast._checkpoint.convert.assignment import Assignment
from narrowcast._checkpoint.convert.carried_scales import carried_scales
from narrowcast._checkpoint.convert.component import Component
from narrowcast._checkpoint.convert.input_scales import measured_scales
from narrowcast._checkpoint.convert.shard import Shard
from narrowcast._checkpoint.convert.transfer import Transfer
from narrowcast._checkpoint.layouts.base import WritableLayout
from narrowcast._checkpoint.models.model import DTYPE_KEYS, Model, ModelKind
from narrowcast._checkpoint.runtimes.hugging_face import needs_dequantize
from narrowcast._checkpoint.runtimes.mlx import MLX
from narrowcast._checkpoint.runtimes.table import TRANSFORMERS
from narrowcast._checkpoint.sources.markers import QUANTIZATION_KEYS, config_sections, remove_markers, without_markers
from narrowcast._checkpoint.sources.side_files import MISTRAL_CONFIG_FILE
from narrowcast._checkpoint.sources.weight_files import INDEX_SUFFIX, MISTRAL_STEM, SHARD_NUMBERS, SUFFIX
from narrowcast._checkpoint.tensors.scheme_names import family_of
from narrowcast._checkpoint.tensors.tensor import origins_metadata
from narrowcast._spec.formats import Format, is_standard_float


@dataclass(frozen=True)
class FilePlan:
    component: Component
    assignment: Assignment
    transfers: list[Transfer]
    """Those of the assignment, and those of the scales for activations."""
    shards: list[Shard]
    documents: dict[str, Any]
    """The JSON files to write. These names, and the shards', are paths within DST."""
    new_format: Format | None
    """The config's dtype, if it changes."""

    @property
    def quantized(self) -> dict[str, Transfer]:
        """The transfers that make new codes, by the names of their sources."""
        return {transfer.source.name: transfer for transfer in self.transfers if transfer.action == "quantize"}


def make_plan(component: Component, assignment: Assignment, container: Container) -> FilePlan:
    source, outcome = component.source, assignment.outcome
    layout = assignment.recipe.layout if outcome.groups else None
    transfers, quantization = assignment.transfers, None
    if layout:
        quantization = _quantization(assignment, layout)
        scales = carried_scales(component.checkpoint, layout, outcome.groups, has_attention=bool(outcome.attention))
        measured = {transfer.output.name: transfer for transfer in measured_scales(assignment, layout)}
        # New codes come with new scales, in place of any that the source had.
        carried = [transfer for transfer in scales if transfer.output.name not in measured]
        transfers = [*transfers, *carried, *measured.values()]
    embedded = quantization if outcome.is_lone_file else None
    renames = _gets_usual_names(component, assignment)
    shards = _shards(component, container, transfers, layout, embedded, outcome.is_lone_file, renames=renames)
    new_format = None if outcome.is_lone_file else _new_format(assignment, layout)
    documents = {}
    if not outcome.is_lone_file:
        if source.config is not None or quantization:
            fields = layout.config_fields(quantization) if layout and quantization else {}
            documents[source.config_name] = _config(source.config or {}, new_format, outcome.model.kind) | fields
        if layout and quantization:
            documents |= layout.side_documents(quantization)
        if source.index_name and not renames:
            documents[source.output_name(source.index_name)] = _index(shards, component.prefix)
        elif len(shards) > 1:
            documents[_stem(component) + INDEX_SUFFIX] = _index(shards, component.prefix)
    documents = {component.prefix + name: document for name, document in documents.items()}
    return FilePlan(component, assignment, transfers, shards, documents, new_format)


def _quantization(assignment: Assignment, layout: WritableLayout) -> dict[str, Any]:
    quantization = layout.description(assignment.outcome)
    if sets_dequantize(assignment):
        quantization["dequantize"] = True
    return quantization


def sets_dequantize(assignment: Assignment) -> bool:
    """Whether the config itself tells transformers to decode while loading.

    Then pipelines, sentence-transformers and diffusers can load the model too, with no argument passed through them.
    """
    runtime = assignment.recipe.request.runtime
    return not (runtime and runtime.is_engine) and needs_dequantize(assignment.outcome)


def _stem(component: Component) -> str:
    """What the model's loaders expect the names of its weights to start with."""
    if component.source.config_name == MISTRAL_CONFIG_FILE:
        return MISTRAL_STEM
    return "diffusion_pytorch_model" if component.model.kind == ModelKind.DIFFUSERS else "model"


def _gets_usual_names(component: Component, assignment: Assignment) -> bool:
    """Whether the output's files are named as loaders expect, and not as the source's are.

    AutoGPTQ and early MLX had names of their own for a model's files, and mlx-lm now finds only `model*`.
    """
    source, runtime = component.source, assignment.recipe.request.runtime
    if source.path.is_file():
        # A split GGUF model is named by one of its files.
        return True
    names = {SHARD_NUMBERS.sub("", source.output_name(name)) for name in source.shards}
    if component.model.kind != ModelKind.TRANSFORMERS or names == {f"model{SUFFIX}"}:
        return False
    is_for_mlx = runtime is MLX or assignment.outcome.layout == "mlx"
    return is_for_mlx or source.quantization.get("quant_method") in ("gptq", "awq", "mlx")


def _kept_metadata(model: Model, header: Header) -> dict[str, str]:
    metadata = without_markers(header.metadata)
    # Loaders take this format to mean that the tensors have MLX's names and shapes, as a tower's may still have.
    was_mlx_layout = model.source.quantization.get("quant_method") == "mlx"
    if was_mlx_layout and not (model.changed_by_mlx or model.has_tower_config):
        metadata.pop("format", None)
    return metadata


def _shards(
    component: Component,
    container: Container,
    transfers: list[Transfer],
    layout: WritableLayout | None,
    embedded: dict[str, Any] | None,
    is_one_file: bool,
    *,
    renames: bool,
) -> list[Shard]:
    """One for each source shard that holds any tensor's data. Scales follow their weight.

    `embedded` is the quantization_config of a lone file, which goes into its metadata.
    """
    source, by_path = component.source, defaultdict(list)
    homes: dict[str, str] = {}
    for transfer in transfers:
        path = str(source.path) if is_one_file else transfer.source.pieces[0].data.path
        # Experts that are stacked into one entry all go to the shard of the first.
        by_path[homes.setdefault(transfer.output.pieces[0].data.name, path)].append(transfer)
    headers = {name: header for name, header in source.shards.items() if header.path in by_path}
    shards = []
    for number, (name, header) in enumerate(headers.items(), 1):
        name = source.output_name(name)
        if renames:
            numbers = f"-{number:05}-of-{len(headers):05}" if len(headers) > 1 else ""
            name = _stem(component) + numbers + container.suffix
        elif len(headers) < len(source.shards) and all(map(SHARD_NUMBERS.search, headers)):
            # Some shards held only scales, and are gone, so the rest are numbered again.
            name = SHARD_NUMBERS.sub(f"-{number:05}-of-{len(headers):05}", name)
        metadata = {**container.default_metadata, **_kept_metadata(component.model, header)}
        if layout:
            scaled = [transfer.output for transfer in by_path[header.path] if transfer.output.scheme]
            metadata |= origins_metadata(scaled)
            metadata |= layout.metadata([piece for tensor in scaled for piece in tensor.pieces])
        if embedded:
            metadata[QUANTIZATION_KEYS[0]] = json.dumps(embedded)
        shard = Shard(component.prefix + name, container, by_path[header.path], metadata)
        container.check_holds(shard.entries)
        shards.append(shard)
    return shards


def _new_format(assignment: Assignment, layout: WritableLayout | None) -> Format | None:
    """The dtype that the config must state, if that changes."""
    model, encoding = assignment.outcome.model, assignment.recipe.encoding
    if layout and model.kind == ModelKind.TRANSFORMERS:
        for group in assignment.outcome.groups:
            if needed := TRANSFORMERS.model_formats.get((layout.name, family_of(group.scheme))):
                # With --to a format, and schemes by --set, the source's dtype no longer holds even if it is this one.
                is_unchanged = needed == model.format and not isinstance(encoding, Format)
                return None if is_unchanged else needed
    if isinstance(encoding, Format) and is_standard_float(encoding) and assignment.converted:
        return encoding
    return None


def _config(config: dict[str, Any], format: Format | None, kind: ModelKind) -> dict[str, Any]:
    config = copy.deepcopy(config)
    remove_markers(config)
    if format:
        named = [(section, key) for section in config_sections(config) for key in DTYPE_KEYS if key in section]
        # The configs of diffusers and Mistral have no such setting, and diffusers warns of any that it does not know.
        if kind not in (ModelKind.DIFFUSERS, ModelKind.MISTRAL) and not any(key in config for key in DTYPE_KEYS):
            named.append((config, "dtype"))
        for section, key in named:
            section[key] = format.name
    return config


def _index(shards: list[Shard], prefix: str) -> dict[str, Any]:
    entries = [(entry, shard.name.removeprefix(prefix)) for shard in shards for entry in shard.entries]
    return {
        "metadata": {"total_size": sum(entry.nbytes for entry, _ in entries)},
        "weight_map": dict(sorted((entry.name, name) for entry, name in entries)),
    }
