"""A summary of a checkpoint, from its headers."""

from typing import Any

from narrowcast._checkpoint.checkpoint import read_checkpoint
from narrowcast._checkpoint.convert.report import kind_of
from narrowcast._checkpoint.models.model import Model
from narrowcast._checkpoint.source import PathLike, open_source
from narrowcast._checkpoint.storage import plain
from narrowcast._checkpoint.tensors import Tensor, whole
from narrowcast._errors import CheckpointError


def inspect(path: PathLike) -> dict[str, Any]:
    """The layout, formats and sizes, and under "faults" what would stop a conversion."""
    layout, faults, shards, config = None, [], [], None
    tensors: dict[str, Tensor] = {}
    try:
        source = open_source(path)
        shards, config = list(source.shards), source.config
        # What there is to show if the scales turn out not to match the weights.
        tensors = {name: whole(plain(entry)) for name, entry in source.entries.items()}
        checkpoint = read_checkpoint(source)
        tensors, layout = checkpoint.tensors, checkpoint.layout and checkpoint.layout.name
    except CheckpointError as fault:
        faults.append(str(fault))
    formats: dict[str, dict[str, int]] = {}
    for tensor in tensors.values():
        sums = formats.setdefault(kind_of(tensor), {"tensors": 0, "values": 0, "bytes": 0})
        sums["tensors"] += 1
        sums["values"] += tensor.size
        sums["bytes"] += tensor.nbytes
    model = Model(config, tensors)
    return {
        "layout": layout,
        "shards": shards,
        "values": sum(sums["values"] for sums in formats.values()),
        "bytes": sum(sums["bytes"] for sums in formats.values()),
        "formats": formats,
        "tensors": {
            name: {"format": kind_of(t), "shape": list(t.shape), "bytes": t.nbytes, "role": model.role(t).value}
            for name, t in tensors.items()
        },
        "faults": faults,
    }
