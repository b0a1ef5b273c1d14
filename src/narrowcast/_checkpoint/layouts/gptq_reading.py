"""Working out a GPTQ or AWQ layer's scheme. The config lists the candidates, and the tensors choose among them.

So the patterns of GPTQ's `dynamic` are never run: loaders match them against names of their own, which may differ.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from narrowcast._api.elements import unpack
from narrowcast._checkpoint.containers.base import Entry
from narrowcast._checkpoint.containers.reading import Array, read_whole
from narrowcast._checkpoint.disk.user_input import shortened
from narrowcast._checkpoint.layouts.base import FLOAT_SCALES
from narrowcast._checkpoint.layouts.reading import check_entry, companion
from narrowcast._checkpoint.sources.source import Source
from narrowcast._checkpoint.tensors.shared_schemes import integer_scheme
from narrowcast._checkpoint.tensors.storage import Storage
from narrowcast._checkpoint.tensors.words import packed_midpoints
from narrowcast._spec.numbers import ceiling_divide


class LayerEntries(NamedTuple):
    module: str
    data: Entry
    zeros: Entry
    scales: Entry


def layer_entries(source: Source) -> Iterator[LayerEntries]:
    for name, data in source.entries.items():
        module, _, ending = name.rpartition(".")
        if ending == "qweight":
            zeros, scales = (companion(source, data, f"{module}.{part}") for part in ("qzeros", "scales"))
            for entry in (data, zeros, scales):
                if len(entry.shape) != 2 or not entry.size:
                    raise entry.fault(f"has shape {list(entry.shape)}, and must be a matrix")
            check_entry(data, ["int32"], data.shape)
            check_entry(scales, [format.name for format in FLOAT_SCALES], scales.shape)
            yield LayerEntries(module, data, zeros, scales)
        elif ending == "scales" and f"{module}.qweight" not in source.entries:
            raise data.fault("scales no packed weight. If it scales an activation, as AWQ may, it cannot be read")


def declared_sizes(source: Source, sections: list[dict[str, Any]], key: str) -> list[int]:
    """The group sizes or widths that a config has, the usual one first."""
    if key not in sections[0]:
        raise source.fault(f"has no {key} in its quantization_config")
    values = [section[key] for section in sections if key in section]
    for value in values:
        if type(value) is not int or not (0 < value < 2**31 or value == -1):
            raise source.fault(f"has {shortened(repr(value))} for {key} in its quantization_config")
    return list(dict.fromkeys(values))


def fitting_group_size(layer: LayerEntries, columns: int, sizes: list[int]) -> int:
    """Of sizes that give as many groups as there are, one that divides the width is the likeliest."""
    count = layer.scales.shape[0]
    fitting = [size for size in sizes if count == (1 if size < 0 else ceiling_divide(columns, size))]
    if not fitting:
        raise layer.scales.fault(
            f"has {count} groups for {columns} inputs, and the config has groups of {' or '.join(map(str, sizes))}"
        )
    return min(fitting, key=lambda size: size < 0 or columns % size != 0)


def stored_zero_points(layer: LayerEntries) -> Array:
    """The bytes of `qzeros`, in a row for each group."""
    return read_whole(layer.zeros).reshape(layer.zeros.shape[0], -1)


def are_midpoints(stored: Array, bits: int, outputs: int, *, less: int) -> bool:
    expected = packed_midpoints(bits, outputs, less)
    return bool((stored[:, : len(expected)] == expected).all())


def has_all_bits_set(stored: Array, bits: int, outputs: int) -> bool:
    """Whether any one zero point has."""
    return bool(np.max(unpack(stored.view(np.uint32), bits, count=outputs)) == 2**bits - 1)


def layer_storage(layer: LayerEntries, shape: tuple[int, int], bits: int, size: int, *, is_symmetric: bool) -> Storage:
    assert layer.scales.float_format
    try:
        scheme = integer_scheme(bits, (1, size), layer.scales.float_format, has_zero_points=not is_symmetric)
    except ValueError as error:
        raise layer.scales.fault(f"has groups that cannot be read: {error}") from None
    name, parts = f"{layer.module}.weight", {"data": layer.data, "scales": layer.scales}
    if is_symmetric:
        return Storage(name, shape, scheme.element, scheme, parts, extras=(layer.zeros,))
    return Storage(name, shape, scheme.element, scheme, parts | {"zero_points": layer.zeros})
