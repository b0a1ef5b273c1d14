"""Turning one tensor into another, a window at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Literal, TypeAlias

import numpy as np

from narrowcast._api.blocks import quantize
from narrowcast._api.elements import cast, decode, encode, transcode
from narrowcast._api.quantized import arrays_of
from narrowcast._api.statistics import largest_magnitude, tensor_scale_for
from narrowcast._arrays.tagged import Tagged
from narrowcast._checkpoint.containers.base import Entry
from narrowcast._checkpoint.containers.reading import Array
from narrowcast._checkpoint.containers.writing import Writer
from narrowcast._checkpoint.tensors.difference import Difference, quick_difference
from narrowcast._checkpoint.tensors.shared_schemes import scheme_with
from narrowcast._checkpoint.tensors.storage import PartArrays, Storage, plain, to_float32
from narrowcast._checkpoint.tensors.tensor import Tensor, flattened, transpose, whole
from narrowcast._checkpoint.tensors.windows import MOST_VALUES, QUICK_VALUES, Window, areas, is_oversized, windows
from narrowcast._codecs.scales import LEAST_TENSOR_SCALE
from narrowcast._spec.formats import E4M3, E4M3FNUZ, FLOAT32, Format, is_narrow
from narrowcast._spec.parts import parts_of
from narrowcast._spec.schemes import Scheme, can_search

Action: TypeAlias = Literal["copy", "cast", "quantize", "keep codes", "invert", "measure"]
"""With "keep codes", a scaled tensor only changes its layout. "invert" gives an input scale's reciprocal, and
"measure" writes one that calibration found."""

MaximumKey: TypeAlias = tuple[str, int] | tuple[str, int, int, int]
"""A tensor's name and one of its matrices, and for an oversized block its first row and column."""

_LEAST_TENSOR_SCALE = np.float32(LEAST_TENSOR_SCALE)


@dataclass(frozen=True, slots=True)
class Transfer:
    action: Action
    source: Tensor
    output: Tensor
    scheme: Scheme | None = None
    """What chooses the codes. A layout may store its scales in a wider format."""
    rule: str | None = None
    fused: tuple[Tensor, ...] = ()
    """The source tensors that share one tensor scale with this one, itself included."""
    importance: Array | None = field(default=None, compare=False)
    """What the search weights each column by, with a row for each matrix."""
    calibrated: Storage | None = None
    """The scales and codes, if calibration has chosen them already. It has the output's grid as its shape."""

    def fused_with(self, fused: tuple[Tensor, ...]) -> "Transfer":
        return replace(self, fused=fused)

    def reshaped(self) -> "Transfer":
        """The same transfer in the shape that makes the fewest windows."""
        if self.action == "copy" and not self._reorders_values:
            source, output = (_as_bytes(tensor.pieces[0].data) for tensor in (self.source, self.output))
        else:
            source, output = flattened(self.source, self.output)
        return replace(self, source=source, output=output)

    @property
    def _reorders_values(self) -> bool:
        """Whether a copy's bytes differ between the two files, so that it has to go by way of the values."""
        pieces = self.source.pieces[0], self.output.pieces[0]
        return not self.source.scheme and any(piece.is_rearranged for piece in pieces) and bool(self.source.format)

    def windows(self) -> Iterator[Window]:
        piece = self.output.pieces[0]
        height = piece.grid.rows
        if self.action == "keep codes" and not self.swaps_axes:
            height = min(height, self.source.pieces[0].grid.rows)
        for area in areas(self.output.grid, height):
            yield from windows(area, piece.window_sides, self._values_in_window)

    @property
    def _values_in_window(self) -> int | None:
        if self.swaps_axes or self.source.pieces[0].lies_transposed or self.output.pieces[0].lies_transposed:
            # A window is then a strip of a file's columns, so the fewer the better.
            return MOST_VALUES
        # A search is slow enough to use every thread, and only the usual windows leave memory for them all.
        return None if self.is_searched else QUICK_VALUES

    def values(self, window: Window) -> Array:
        return self.source.values(window, self.output.transposed)

    @property
    def swaps_axes(self) -> bool:
        return self.source.transposed != self.output.transposed

    @property
    def can_run_whole(self) -> bool:
        """Whether a source of one small matrix can be given as one window."""
        return (
            self.action in ("quantize", "cast", "keep codes") and len(self.output.pieces) == 1 and not self.swaps_axes
        )

    @property
    def has_oversized_blocks(self) -> bool:
        """Whether its scales need maxima that were found in an earlier pass."""
        return self.action == "quantize" and is_oversized(self.output.pieces[0].sides)

    @property
    def is_searched(self) -> bool:
        """Whether `best` searches for its scales. Large blocks get the default rule's, unless it is weighted."""
        if self.calibrated or (self.importance is not None and not self.has_oversized_blocks):
            return True
        _, rows, columns = self.output.pieces[0].grid
        return self.rule == "best" and self.scheme is not None and can_search(self.scheme, (rows, columns))

    def block_key(self, window: Window) -> MaximumKey:
        """Names the oversized block that holds the window."""
        piece, local = self.output.locate(window)
        top = window.rows.start - local.rows.start % piece.sides[0]
        return self.source.name, window.matrix, top, window.columns.start // piece.sides[1]

    def run(self, window: Window, values: Array, writer: Writer, maxima: dict[MaximumKey, float]) -> Difference:
        """Convert and write one window of the output, given its `values` in the source. Returns its error."""
        piece, local = self.output.locate(window)
        if self.action in ("copy", "measure"):
            piece.write_data(writer, local, values)
            return Difference()
        if self.action == "invert":
            piece.write_data(writer, local, np.float32(1) / cast(values, FLOAT32))
            return Difference()
        if self.action == "cast":
            data, result = _cast(values, piece)
            piece.write_data(writer, local, data)
            return Difference() if result is values else quick_difference(values, result)
        if self.action == "quantize":
            arrays = self._quantized(values, window, piece, maxima)
        else:
            arrays = self._kept(window, piece)
        assert piece.scheme
        # The check raises if the source itself is at fault. A block of NaNs would pass for one that was kept exactly.
        change = quick_difference(
            values, piece.as_quantized(local, arrays), lambda: finite_maximum(self.source, values)
        )
        if change.nonfinite:
            raise self.source.pieces[0].data.fault(f"holds values that {piece.scheme} cannot reach")
        piece.write_parts(writer, local, arrays)
        return change

    def _quantized(self, values: Array, window: Window, piece: Storage, maxima: dict[MaximumKey, float]) -> PartArrays:
        scheme = self.scheme
        assert scheme and piece.scheme
        multiplier = None
        if scheme.two_level:
            largest = max(maxima.get((tensor.name, window.matrix), 0.0) for tensor in self.fused)
            multiplier, stored_tensor_scale = tensor_scales(largest, scheme, piece.divides)
        if self.calibrated:
            arrays = self.calibrated.read_parts(window)
        elif self.has_oversized_blocks:
            arrays = self._quantized_within_block(values, maxima[self.block_key(window)], multiplier)
        else:
            columns = slice(window.columns.start, window.columns.stop)
            importance = None if self.importance is None else self.importance[window.matrix, columns].view(Tagged)
            q = quantize(values.view(Tagged), scheme, rule=self.rule, tensor_scale=multiplier, importance=importance)
            arrays = arrays_of(q)
        if scheme.two_level:
            arrays["tensor_scale"] = np.asarray(stored_tensor_scale)
        return _as_stored(arrays, scheme, piece.scheme)

    def _quantized_within_block(self, values: Array, maximum: float, multiplier: float | None) -> PartArrays:
        """For a window that lies inside an oversized block, whose largest magnitude is `maximum`."""
        scheme = self.scheme
        assert scheme
        # `best` does not search such a large block.
        rule = None if self.rule == "best" else self.rule
        # An array of the maximum alone gets the same scale as the whole block would.
        alone = np.full((1, 1), maximum, np.float32)
        scales = quantize(alone.view(Tagged), scheme, rule=rule, tensor_scale=multiplier).scales
        scale = to_float32(scales, scheme.scale).reshape(()) * np.float32(multiplier or 1)
        return {"data": encode(values, scheme.element, packing="lsb", scale=float(scale)), "scales": scales}

    def _kept(self, window: Window, piece: Storage) -> PartArrays:
        origin, local = self.source.locate(window.transposed() if self.swaps_axes else window)
        scheme = origin.scheme
        assert scheme and piece.scheme
        arrays = origin.read_parts(local)
        if self.swaps_axes:
            arrays = {name: transpose(array) if array.ndim else array for name, array in arrays.items()}
        elif origin.sides[1] > piece.sides[1] and scheme.block:
            arrays = _for_shorter_blocks(arrays, scheme, window.columns, origin.sides[1], piece.sides[1])
        if (origin.format, piece.format) == (E4M3, E4M3FNUZ):
            # Each code means half as much in FNUZ, so the scales double. Only -0 changes its code, which would be NaN.
            arrays["data"] = transcode(arrays["data"], E4M3, E4M3FNUZ, source_scale=0.5)
            arrays["scales"] = to_float32(arrays["scales"], scheme.scale) * np.float32(2)
            scheme = scheme_with(scheme, scale=FLOAT32)
        if scheme.two_level and origin.divides != piece.divides:
            arrays["tensor_scale"] = np.asarray(np.float32(1) / arrays["tensor_scale"])
        return _as_stored(arrays, scheme, piece.scheme)


def _for_shorter_blocks(arrays: PartArrays, scheme: Scheme, columns: range, old: int, new: int) -> PartArrays:
    """Give each block of `new` columns the scale, and any offset, of the block of `old` columns in which it lies."""
    blocks = np.arange(columns.start, columns.stop, new) // old - columns.start // old
    return arrays | {
        part.name: arrays[part.name].take(blocks, axis=1) for part in parts_of(scheme) if part.per == "block"
    }


def _as_bytes(entry: Entry) -> Tensor:
    return whole(plain(Entry(entry.name, "uint8", (entry.nbytes,), entry.path, entry.offset, entry.stamp)))


def finite_maximum(tensor: Tensor, values: Array) -> float:
    """The largest magnitude among some of the tensor's values. Raises CheckpointError if no scale can express it."""
    largest = largest_magnitude(values, finite=False)
    if not largest <= FLOAT32.max:
        kind = "NaN or infinite weights" if not math.isfinite(largest) else "weights beyond float32's range"
        raise tensor.pieces[0].data.fault(
            f"holds {kind}, which no scale can express: repair it, or leave it out with --skip"
        )
    return largest


def _cast(values: Array, piece: Storage) -> tuple[Array, Array]:
    """The bytes to store, and the values that they stand for."""
    assert piece.format
    if values.dtype == piece.data.tagged_dtype:
        return values, values
    if piece.format.bits >= 8:
        result = cast(values.view(Tagged), piece.format)
        return result, result
    codes = encode(values, piece.format, packing="lsb")
    return codes, decode(codes, piece.format, packing="lsb", count=values.shape[1])


def tensor_scales(largest: float, scheme: Scheme, divides: bool) -> tuple[float, np.float32]:
    """The multiplier with which to quantize, and the number to store."""
    if not (divides and largest):
        multiplier = tensor_scale_for(largest, scheme)
        return float(multiplier), multiplier
    # The reciprocal of the multiplier would round twice, and differ from what such a layout's own tools store.
    reach, one = np.float32(scheme.element.max * scheme.scale.max), np.float32(1)
    with np.errstate(over="ignore", under="ignore"):
        divisor = min(reach / np.float32(largest), one / _LEAST_TENSOR_SCALE)
        return float(one / divisor), divisor


def _as_stored(arrays: PartArrays, scheme: Scheme, stored: Scheme) -> PartArrays:
    """The parts that the `stored` scheme has. Each that is per block becomes a matrix, in that scheme's format."""
    formats = {part.name: part.format for part in parts_of(scheme)}
    result = {part.name: arrays[part.name] for part in parts_of(stored)}
    for part in parts_of(stored):
        if part.per == "block":
            result[part.name] = _recast(np.atleast_2d(arrays[part.name]), formats[part.name], part.format)
    return result


def _recast(array: Array, old: Format, new: Format) -> Array:
    if old == new:
        return array
    values = to_float32(array, old)
    return np.asarray(encode(values, new) if is_narrow(new) else cast(values.view(Tagged), new))
