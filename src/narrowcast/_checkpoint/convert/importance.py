"""`--imatrix`: finding each tensor's importance in llama.cpp's file."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from narrowcast._checkpoint.containers.reading import Array
from narrowcast._checkpoint.convert.component import Component
from narrowcast._checkpoint.convert.job import Job
from narrowcast._checkpoint.convert.transfer import Transfer
from narrowcast._checkpoint.convert.warnings import first_and_count
from narrowcast._checkpoint.gguf.imatrix import read_imatrix
from narrowcast._checkpoint.gguf.metadata import EMBEDDING, HEAD
from narrowcast._checkpoint.gguf.placements import Slot, placements
from narrowcast._checkpoint.gguf.settings import read_settings
from narrowcast._checkpoint.tensors.windows import grid_of
from narrowcast._errors import CheckpointError

_LEAST_SHARE = np.float32(2.0**-16)
"""Of a matrix's mean importance. A column that the text never used should still count for something."""


def with_importance(job: Job, path: Path) -> Job:
    """The job, with a weighted search for each tensor that the file has sums for."""
    sums, plan = read_imatrix(path), job.plans[0]
    slots = _slots(plan.component)
    weighted, missing = {}, []
    for name, transfer in plan.quantized.items():
        if name in slots and slots[name][0].name in sums:
            weighted[name] = replace(transfer, importance=_importance(transfer, slots[name], sums, path))
        elif name not in slots or slots[name][0].name not in (EMBEDDING, HEAD):
            # llama-imatrix leaves those two out by default.
            missing.append(name)
    if not weighted:
        raise CheckpointError(f"{path} has no entry for any tensor that gets new codes: it is another model's")

    def changed(transfers: Iterable[Transfer]) -> list[Transfer]:
        return [weighted.get(transfer.source.name, transfer) for transfer in transfers]

    shards = [replace(shard, transfers=changed(shard.transfers)) for shard in plan.shards]
    notes = []
    if missing:
        notes.append(f"{path.name} has no entry for {first_and_count(missing)}, so all their columns count alike")
    plan = replace(plan, transfers=changed(plan.transfers), shards=shards)
    return replace(job, plans=[plan], notes=[*job.notes, *notes])


def _slots(component: Component) -> dict[str, tuple[Slot, ...]]:
    """Where GGUF has each tensor. The importance matrix goes by those names, whatever DST is."""
    source = component.source
    if component.is_gguf and source.config is None:
        return {tensor.name: (Slot(tensor.name, tensor.shape),) for tensor in component.tensors}
    try:
        settings = read_settings(source.config, str(source.path))
    except CheckpointError:
        raise source.fault(
            "is no model whose tensors have known names in GGUF, and --imatrix goes by those: use --calibrate"
        ) from None
    slots = {}
    for placement in placements(settings, component.checkpoint.tensors):
        if placement.name not in component.checkpoint.tensors and not placement.is_optional:
            raise source.fault(f"lacks the tensor {placement.name}, which its config calls for")
        slots[placement.name] = placement.slots
    return slots


def _importance(transfer: Transfer, slots: tuple[Slot, ...], sums: Mapping[str, Array], path: Path) -> Array:
    """A row for each of the output's matrices."""
    slot, (matrices, _, columns) = slots[0], transfer.output.grid
    values, stored = sums[slot.name], grid_of(slot.shape).matrices
    if values.size != stored * columns:
        raise CheckpointError(
            f"{path} has {values.size} sums for {slot.name}, which needs {stored * columns}: it is another model's"
        )
    rows = values.reshape(stored, columns)[slot.expert or 0 :][:matrices]
    means = rows.mean(axis=1, keepdims=True, dtype=np.float64)
    # An expert that saw no token has only zeros, and its columns then count alike.
    return np.asarray((rows / np.where(means > 0, means, 1)).astype(np.float32) + _LEAST_SHARE)
