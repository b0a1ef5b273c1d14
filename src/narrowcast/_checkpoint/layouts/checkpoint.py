"""A checkpoint as its tensors, with every scale joined to its weight."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from narrowcast._checkpoint.containers.base import Entry
from narrowcast._checkpoint.disk.json_documents import check_item_count, nesting_fault
from narrowcast._checkpoint.layouts.base import Layout
from narrowcast._checkpoint.layouts.native import METADATA_KEY, Native
from narrowcast._checkpoint.layouts.table import LAYOUTS
from narrowcast._checkpoint.layouts.unsupported import refuse_left_overs, refuse_unknown_parts, refuse_unsupported
from narrowcast._checkpoint.sources.source import Source
from narrowcast._checkpoint.tensors.storage import plain
from narrowcast._checkpoint.tensors.tensor import ORIGINS_KEY, Tensor, restore_origins, whole

_CALIBRATION = re.compile(r"(\.(input|input_global|output|[qkv]|kv)|[._]activation)_(scale|zero_point)$|\.qscale_act$")


@dataclass(frozen=True)
class Checkpoint:
    source: Source
    layout: Layout | None
    tensors: dict[str, Tensor]
    """By their original names, in the order of the files."""
    calibration: list[Entry]
    """Scales of activations and of the KV cache, which mean nothing without the source's quantization_config."""


def read_checkpoint(source: Source) -> Checkpoint:
    refuse_unsupported(source, [layout.quant_method for layout in LAYOUTS])
    for header in source.shards.values():
        for key in (METADATA_KEY, ORIGINS_KEY):
            check_item_count(header.metadata.get(key, ""), f"{header.path}: the {key} metadata")
    layout = _find_layout(source)
    scaled = list(layout.read(source)) if layout else []
    used = {entry.name for tensor in scaled for entry in tensor.entries}
    used.update(entry.name for entry in (layout.markers(source) if layout else ()))
    rest = [entry for name, entry in source.entries.items() if name not in used]
    # Our own layout lists what is scaled, so any other tensor beside it is just what it seems.
    foreign = None if isinstance(layout, Native) else layout
    calibration = [entry for entry in rest if foreign and _is_calibration(entry, foreign)]
    rest = [entry for entry in rest if not (foreign and _is_calibration(entry, foreign))]
    refuse_left_overs(source, rest)
    _refuse_orphans(source, rest, foreign)
    if not isinstance(layout, Native):
        refuse_unknown_parts(scaled, [entry for entry in rest if not _CALIBRATION.search(entry.name)])
    pieces = _by_name((tensor.pieces[0].name, tensor) for tensor in (*scaled, *(whole(plain(e)) for e in rest)))
    for header in source.shards.values():
        try:
            restore_origins(pieces, header)
        except RecursionError:
            raise nesting_fault(f"{header.path}: the {ORIGINS_KEY} metadata") from None
    ordered = sorted(pieces.values(), key=lambda tensor: (tensor.pieces[0].data.path, tensor.pieces[0].data.offset))
    return Checkpoint(source, layout, _by_name((tensor.name, tensor) for tensor in ordered), calibration)


def _is_calibration(entry: Entry, layout: Layout) -> bool:
    return bool(_CALIBRATION.search(entry.name)) or entry.name.endswith(layout.calibration_suffixes)


def _find_layout(source: Source) -> Layout | None:
    method = source.quantization.get("quant_method")
    if not method:
        return next((layout for layout in LAYOUTS if layout.recognises(source)), None)
    declared = [layout for layout in LAYOUTS if layout.quant_method == method]
    return next((layout for layout in declared if layout.recognises(source)), declared[0])


def _by_name(pairs: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for name, tensor in pairs:
        if (other := tensors.setdefault(name, tensor)) is not tensor:
            raise tensor.pieces[0].data.fault(f"and tensor {other.pieces[0].data.name} both stand for {name}")
    return tensors


def _refuse_orphans(source: Source, entries: list[Entry], foreign: Layout | None) -> None:
    """Codes that were taken for values, or a scale that was left unapplied, would be wrong weights in silence."""
    for entry in entries:
        if any(layout.is_part(entry) for layout in LAYOUTS):
            where = f" in the {foreign.name} layout" if foreign else ""
            raise entry.fault(f"is an orphan: no scaled weight that can be read{where} goes with it")
    for entry in entries:
        is_integer_weight = entry.dtype in ("int8", "uint8") and entry.name.endswith(".weight")
        if len(entry.shape) >= 2 and entry.bits <= 8 and (entry.float_format or is_integer_weight):
            stem = entry.name.removesuffix("weight")
            endings = ("scale", "scales", "weight.scale", "weight_scales", "_scale", ".scale")
            if scale := next((stem + ending for ending in endings if stem + ending in source.entries), None):
                raise entry.fault(f"is scaled by {scale} in a way that cannot be read")
            if foreign and not (foreign.has_plain_casts and entry.float_format):
                raise entry.fault(
                    f"holds {entry.dtype_label} codes, but its scale is missing from this {foreign.name} checkpoint"
                )
