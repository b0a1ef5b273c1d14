"""Deciding, from headers alone, what becomes of every tensor and file."""

import copy
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from narrowcast._checkpoint.checkpoint import Checkpoint
from narrowcast._checkpoint.convert.choice import Chooser, matches
from narrowcast._checkpoint.convert.shard import Shard
from narrowcast._checkpoint.convert.target import Scaling, describe
from narrowcast._checkpoint.convert.transfer import Transfer
from narrowcast._checkpoint.layouts.base import Outcome, some
from narrowcast._checkpoint.layouts.native import METADATA_KEY
from narrowcast._checkpoint.models.model import DTYPE_KEYS, Model, Role, fused_group
from narrowcast._checkpoint.source import QUANTIZATION_KEYS, SHARD_NUMBERS, config_sections
from narrowcast._checkpoint.tensors import ORIGINS_KEY, origins_metadata
from narrowcast._formats import E4M3, E4M3FNUZ, Format, is_wide


@dataclass
class Plan:
    checkpoint: Checkpoint
    target: Format | Scaling
    shards: list[Shard] = field(default_factory=list)
    documents: dict[str, Any] = field(default_factory=dict)
    """The JSON files to write, by name."""
    copied_files: list[str] = field(default_factory=list)
    left_out_files: list[str] = field(default_factory=list)
    left_wide: dict[str, str] = field(default_factory=dict)
    """The reason, for each tensor that was chosen and could not be converted."""
    warnings: list[str] = field(default_factory=list)


def make_plan(
    checkpoint: Checkpoint, target: Format | Scaling, skip: Sequence[str], only: Sequence[str], *, to_file: bool
) -> Plan:
    plan, source = Plan(checkpoint, target), checkpoint.source
    model = Model(source.config, checkpoint.tensors)
    chooser = Chooser(target, model, skip, only)
    transfers, plan.left_wide = chooser.transfers(checkpoint), chooser.left_wide
    quantization = _describe_layout(plan, model, transfers)
    plan.warnings += _general_warnings(plan, [*skip, *only])
    plan.shards = _shards(plan, transfers, quantization if to_file else None)
    if not to_file:
        if source.config is not None or quantization:
            plan.documents["config.json"] = _config(source.config or {}, _new_format(plan, model), quantization)
        if source.index_name or len(plan.shards) > 1:
            plan.documents[source.index_name or "model.safetensors.index.json"] = _index(plan.shards)
        plan.copied_files, plan.left_out_files = source.other_files()
    return plan


def _describe_layout(plan: Plan, model: Model, transfers: list[Transfer]) -> dict[str, Any] | None:
    """The output's quantization_config. Adds the warnings that go with it."""
    if not isinstance(plan.target, Scaling):
        return None
    layout = plan.target.layout
    scaled = [transfer for transfer in transfers if transfer.target.scheme]
    wide = [transfer.target for transfer in transfers if not transfer.target.scheme]
    outcome = Outcome(plan.target.scheme, model, [transfer.target for transfer in scaled], wide)
    plan.warnings += _scaling_warnings(model, scaled)
    plan.warnings += layout.caveats(outcome)
    return {"quant_method": layout.quant_method, **layout.config(outcome)}


def _scaling_warnings(model: Model, scaled: list[Transfer]) -> Iterator[str]:
    stacks = [transfer for transfer in scaled if model.role(transfer.source) == Role.EXPERTS]
    if unknown := [t for t in stacks if t.action == "quantize" and model.is_transposed(t.source) is None]:
        order = "(expert, inputs, outputs)" if unknown[0].target.transposed else "(expert, outputs, inputs)"
        yield (
            f"the axis order of {some([t.source.name for t in unknown])} cannot be known from the shapes or the "
            f"config, and was taken as {order}"
        )
    scales = defaultdict(set)
    for transfer in scaled:
        if transfer.action == "keep codes":
            scales[fused_group(transfer.source.name)].add(transfer.source.pieces[0].read_tensor_scale(0))
    if split := [parent for (parent, _), values in scales.items() if len(values) > 1]:
        yield (
            f"the fused layers in {some(split)} have different tensor scales in the source, and keep them; "
            "engines that fuse them need one: convert to bf16, and then back"
        )


def _general_warnings(plan: Plan, globs: list[str]) -> Iterator[str]:
    checkpoint = plan.checkpoint
    for glob in globs:
        if not any(matches(name, [glob]) for name in checkpoint.tensors):
            yield f"{glob} matches no tensor (a glob must match a whole name)"
    if checkpoint.calibration:
        names = [entry.name for entry in checkpoint.calibration]
        yield f"the output describes weights only, so activation and KV cache scales are dropped: {some(names)}"
    scaled = next((tensor for tensor in checkpoint.tensors.values() if tensor.scheme and tensor.format == E4M3), None)
    if plan.target == E4M3FNUZ and scaled and (name := describe(E4M3, scaled.scheme)).startswith("fp8_"):
        yield f"e4m3fnuz is a plain cast that drops the scales; --to {name}_fnuz keeps the codes and doubles the scales"


def _shards(plan: Plan, transfers: list[Transfer], embedded: dict[str, Any] | None) -> list[Shard]:
    """One for each source shard that holds any tensor's data. Scales follow their weight."""
    source, by_path = plan.checkpoint.source, defaultdict(list)
    for transfer in transfers:
        by_path[transfer.source.pieces[0].data.path].append(transfer)
    headers = {name: header for name, header in source.shards.items() if header.path in by_path}
    shards = []
    for number, (name, header) in enumerate(headers.items(), 1):
        if source.path.is_file():
            name = "model.safetensors"
        elif len(headers) < len(source.shards) and all(map(SHARD_NUMBERS.search, headers)):
            name = SHARD_NUMBERS.sub(f"-{number:05}-of-{len(headers):05}", name)
        ours = (METADATA_KEY, ORIGINS_KEY, QUANTIZATION_KEYS[0])
        metadata = {"format": "pt"} | {key: value for key, value in header.metadata.items() if key not in ours}
        if isinstance(plan.target, Scaling):
            scaled = [transfer.target for transfer in by_path[header.path] if transfer.target.scheme]
            metadata |= origins_metadata(scaled)
            metadata |= plan.target.layout.metadata([piece for tensor in scaled for piece in tensor.pieces])
        if embedded:
            metadata[QUANTIZATION_KEYS[0]] = json.dumps(embedded)
        shards.append(Shard(name, by_path[header.path], metadata))
    return shards


def _new_format(plan: Plan, model: Model) -> Format | None:
    """The config's dtype, if it changes. Adds the warning that goes with it."""
    target = plan.target
    if isinstance(target, Format):
        return target if is_wide(target) else None
    needed = target.layout.needed_format(target.scheme)
    if needed is None or needed == model.format or not model.is_for_transformers:
        return None
    plan.warnings.append(
        f"the config's dtype becomes {needed.name}, since transformers cannot run this scheme in {model.format.name}; "
        "wide tensors are stored as they were"
    )
    return needed


def _config(config: dict[str, Any], format: Format | None, quantization: dict[str, Any] | None) -> dict[str, Any]:
    config = copy.deepcopy(config)
    sections = config_sections(config)
    for section in sections:
        for key in QUANTIZATION_KEYS:
            section.pop(key, None)
    if format:
        named = [(section, key) for section in sections for key in DTYPE_KEYS if key in section]
        for section, key in named if any(key in config for key in DTYPE_KEYS) else [*named, (config, "dtype")]:
            section[key] = format.name
    return {**config, QUANTIZATION_KEYS[0]: quantization} if quantization else config


def _index(shards: list[Shard]) -> dict[str, Any]:
    entries = [(entry, shard.name) for shard in shards for entry in shard.entries]
    return {
        "metadata": {"total_size": sum(entry.nbytes for entry, _ in entries)},
        "weight_map": dict(sorted((entry.name, name) for entry, name in entries)),
    }
