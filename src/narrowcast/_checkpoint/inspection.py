"""A summary of a checkpoint, from its headers."""

from typing import Any

from narrowcast._checkpoint.disk.user_input import PathLike
from narrowcast._checkpoint.gguf.reading import read_any_checkpoint
from narrowcast._checkpoint.gguf.roles import model_of
from narrowcast._checkpoint.sources.opening import by_prefix, open_model
from narrowcast._checkpoint.sources.source import Source
from narrowcast._checkpoint.tensors.scheme_names import stored_encoding_name
from narrowcast._checkpoint.tensors.storage import plain
from narrowcast._checkpoint.tensors.tensor import whole
from narrowcast._errors import CheckpointError


def inspect(
    src: PathLike, *, revision: str | None = None, subfolder: PathLike | None = None, variant: str | None = None
) -> dict[str, Any]:
    """Return what `narrowcast inspect --json` prints: the layout, and each tensor's format, shape, size and role.

    What would stop a conversion is listed under "faults", and is not raised. A pipeline's tensors are named
    `component/name`, and if its components have different layouts, "layout" names each, with commas between.
    """
    summary: dict[str, Any] = {
        "layout": None,
        "shards": [],
        "values": 0,
        "bytes": 0,
        "formats": {},
        "tensors": {},
        "faults": [],
    }
    try:
        model = open_model(src, revision=revision, subfolder=subfolder, variant=variant, weights_only=True)
    except CheckpointError as fault:
        summary["faults"].append(str(fault))
        return summary
    layouts = [_add_source(summary, prefix, source) for prefix, source in by_prefix(model).items()]
    summary["layout"] = ", ".join(sorted(set(filter(None, layouts)))) or None
    return summary


def _add_source(summary: dict[str, Any], prefix: str, source: Source) -> str | None:
    """Count one model into the summary, and return the name of its layout."""
    try:
        checkpoint = read_any_checkpoint(source)
        tensors, layout = checkpoint.tensors, checkpoint.layout
    except CheckpointError as fault:
        summary["faults"].append(str(fault))
        # The scales do not match the weights, so show each entry as it is.
        tensors, layout = {name: whole(plain(entry)) for name, entry in source.entries.items()}, None
    summary["shards"] += (prefix + name for name in source.shards)
    model = model_of(source, tensors)
    for name, tensor in tensors.items():
        sums = summary["formats"].setdefault(stored_encoding_name(tensor), {"tensors": 0, "values": 0, "bytes": 0})
        sums["tensors"] += 1
        for totals in (sums, summary):
            totals["values"] += tensor.size
            totals["bytes"] += tensor.nbytes
        summary["tensors"][prefix + name] = {
            "format": stored_encoding_name(tensor),
            "shape": list(tensor.shape),
            "bytes": tensor.nbytes,
            "role": model.role(tensor).value,
        }
    return layout.name if layout else None
