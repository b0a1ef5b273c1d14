"""AutoAWQ's `gemm` layout, for reading. It has GPTQ's names, but packs the codes along the outputs, interleaved."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from narrowcast._api.elements import pack, unpack
from narrowcast._checkpoint.containers.base import Entry
from narrowcast._checkpoint.containers.reading import Array, read_items
from narrowcast._checkpoint.disk.user_input import shortened
from narrowcast._checkpoint.layouts.base import Layout
from narrowcast._checkpoint.layouts.gptq_reading import (
    LayerEntries,
    are_midpoints,
    declared_sizes,
    fitting_group_size,
    layer_entries,
    layer_storage,
    stored_zero_points,
)
from narrowcast._checkpoint.layouts.gptq_storage import GptqLayer, ZeroPoints
from narrowcast._checkpoint.layouts.reading import check_entry, linear_tensors
from narrowcast._checkpoint.sources.descriptions import objects_in
from narrowcast._checkpoint.sources.source import Source
from narrowcast._checkpoint.tensors.storage import Storage
from narrowcast._checkpoint.tensors.tensor import Tensor
from narrowcast._checkpoint.tensors.windows import Window
from narrowcast._spec.numbers import ceiling_divide

_BITS = 4
_NIBBLE_OF_OUTPUT = np.array([0, 4, 1, 5, 2, 6, 3, 7])
"""Where each of a word's eight outputs lies in it."""


@dataclass(frozen=True, kw_only=True)
class _AwqLayer(GptqLayer):
    def _read_nibbles(self, entry: Entry, rows: range, outputs: range) -> tuple[Array, Array]:
        """The nibbles of the words that hold the outputs, as they lie, and the column of each output among them."""
        words = range(outputs.start // 8, ceiling_divide(outputs.stop, 8))
        nibbles = unpack(read_items(entry, entry.shape[1], rows, words).view(np.uint8), _BITS)
        word, place = np.divmod(np.arange(outputs.start, outputs.stop), 8)
        return nibbles, 8 * (word - words.start) + _NIBBLE_OF_OUTPUT[place]

    def _read_unsigned_codes(self, window: Window) -> Array:
        nibbles, order = self._read_nibbles(self.data, window.columns, window.rows)
        # The kernel transposes as it packs. Only whole rows are then left to reorder.
        return np.asarray(pack(nibbles.T, _BITS)[order])

    def _read_along_outputs(self, entry: Entry, rows: range, outputs: range) -> Array:
        nibbles, order = self._read_nibbles(entry, rows, outputs)
        return nibbles.take(order, axis=1)


class Awq(Layout):
    name = quant_method = "awq"
    part_suffixes = ()

    def read(self, source: Source) -> Iterator[Tensor]:
        config = source.quantization
        for key in ("version", "format", "checkpoint_format"):
            if (version := str(config.get(key) or "gemm").lower()) != "gemm":
                raise source.fault(f"has AWQ weights in the {key} {shortened(version)}, and only gemm can be read")
        if (bits := config.get("bits", _BITS)) != _BITS:
            raise source.fault(f"has AWQ weights of {shortened(repr(bits))} bits, and only {_BITS} can be read")
        sizes = declared_sizes(source, [{"group_size": 128} | config, *objects_in(config.get("dynamic"))], "group_size")
        may_be_symmetric = not config.get("zero_point", True)
        return linear_tensors(source, (_read(layer, sizes, may_be_symmetric) for layer in layer_entries(source)))


def _read(layer: LayerEntries, group_sizes: list[int], may_be_symmetric: bool) -> Storage:
    inputs, words = layer.data.shape
    outputs, groups = 8 * words, layer.scales.shape[0]
    check_entry(layer.scales, [layer.scales.dtype], (groups, outputs))
    check_entry(layer.zeros, ["int32"], (groups, words))
    size = fitting_group_size(layer, inputs, group_sizes)
    is_symmetric = may_be_symmetric and are_midpoints(stored_zero_points(layer), _BITS, outputs, less=0)
    storage = layer_storage(layer, (outputs, inputs), _BITS, size, is_symmetric=is_symmetric)
    return _AwqLayer.like(storage, zero_points=ZeroPoints.AS_THEY_ARE)
