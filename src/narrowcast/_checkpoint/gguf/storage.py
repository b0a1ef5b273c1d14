"""How a tensor lies in a GGUF file. The same record reads a file and writes one, so the two cannot disagree."""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from narrowcast._api.blocks import dequantize
from narrowcast._api.elements import cast
from narrowcast._api.ggml_records import from_records, to_records
from narrowcast._checkpoint.containers.base import Entry
from narrowcast._checkpoint.containers.gguf_types import TENSOR_TYPES, UNDECODED_TYPES
from narrowcast._checkpoint.containers.reading import Array, read_bytes
from narrowcast._checkpoint.containers.writing import Writer
from narrowcast._checkpoint.tensors.storage import PartArrays, Storage
from narrowcast._checkpoint.tensors.windows import Window
from narrowcast._errors import CheckpointError
from narrowcast._spec.formats import FLOAT32
from narrowcast._spec.ggml import GGML_TYPES
from narrowcast._spec.numbers import ceiling_divide, round_up
from narrowcast._spec.parts import Part, parts_of

# ggml reads as numbers the scale codes that are NaN to us. Each of these means twice the code that it maps to.
_HALVED_SCALES = {"mxfp4": (0xFF, 0xFE), "nvfp4": (0xFF, 0x77)}
_E4M3_NAN = 0x7F


class Change(NamedTuple):
    """How llama.cpp's form of a tensor differs from Hugging Face's."""

    head_rows: int = 0
    """If not 0, llama.cpp interleaves the two halves of each run of so many rows, or of a vector's items."""
    shift: float = 0.0
    factor: float = 1.0
    """llama.cpp has (value + shift) x factor. Only vectors are changed so, and they are never quantized."""

    @property
    def alters_values(self) -> bool:
        return (self.shift, self.factor) != (0.0, 1.0)

    def places(self, rows: range) -> Array:
        """Where the file has these rows."""
        heads, inner = np.divmod(np.arange(rows.start, rows.stop), self.head_rows)
        halves, pairs = np.divmod(inner, self.head_rows // 2)
        return np.asarray(heads * self.head_rows + 2 * pairs + halves)


UNCHANGED = Change()


@dataclass(frozen=True)
class PlainStorage(Storage):
    """Floats or integers."""

    change: Change = UNCHANGED

    @property
    def is_rearranged(self) -> bool:
        return self.change != UNCHANGED

    def values(self, window: Window) -> Array:
        values = self._read(window).view(self.data.tagged_dtype)
        if self.change.alters_values:
            return np.asarray(cast(values, FLOAT32) / np.float32(self.change.factor) - np.float32(self.change.shift))
        return values

    def write_data(self, writer: Writer, window: Window, data: Array) -> None:
        if self.change.alters_values:
            data = (cast(data, FLOAT32) + np.float32(self.change.shift)) * np.float32(self.change.factor)
        self._write(writer, window, np.ascontiguousarray(data).view(np.uint8))

    def _rectangle(self, window: Window) -> tuple[int, range, range]:
        """The bytes of a row, and the window's rows and its bytes in them. It must be made of whole records."""
        _, length, size = TENSOR_TYPES[self.data.dtype]
        if self.change.head_rows and len(self.shape) == 1:
            return size, window.columns, range(size)
        above = window.matrix * self.grid.rows
        rows = range(above + window.rows.start, above + window.rows.stop)
        columns = range(window.columns.start // length * size, window.columns.stop // length * size)
        return self.grid.columns // length * size, rows, columns

    def _read(self, window: Window) -> Array:
        row_bytes, rows, columns = self._rectangle(window)
        if not self.change.head_rows:
            return read_bytes(self.data, row_bytes, rows, columns)
        places = self.change.places(rows)
        touched = range(int(places.min()), int(places.max()) + 1)
        data = read_bytes(self.data, row_bytes, touched, columns)[places - touched.start]
        return np.asarray(data.reshape(len(window.rows), -1))

    def _write(self, writer: Writer, window: Window, data: Array) -> None:
        row_bytes, rows, columns = self._rectangle(window)
        if not self.change.head_rows:
            writer.write_rows(self.data, data, row_bytes, rows.start, columns.start)
            return
        order = np.argsort(places := self.change.places(rows))
        data, places = data.reshape(len(rows), -1)[order], places[order]
        # Whole heads make one run of rows. A head that the window cuts leaves gaps.
        cuts = (np.flatnonzero(np.diff(places) > 1) + 1).tolist()
        for start, stop in itertools.pairwise([0, *cuts, len(rows)]):
            writer.write_rows(self.data, data[start:stop], row_bytes, int(places[start]), columns.start)


@dataclass(frozen=True)
class RecordStorage(PlainStorage):
    """A scheme in ggml's records. One entry holds every part, except for NVFP4's tensor scale, which may be absent."""

    @property
    def entries(self) -> list[Entry]:
        return [entry for name, entry in self.parts.items() if name in ("data", "tensor_scale")]

    @property
    def has_foreign_parts(self) -> bool:
        return False

    @property
    def is_rearranged(self) -> bool:
        return True

    def values(self, window: Window) -> Array:
        wider = self._in_whole_records(window)
        arrays, halved = self._read_records(wider)
        values = np.asarray(dequantize(self.as_quantized(wider, arrays)))
        if halved is not None:
            with np.errstate(over="ignore"):
                values.reshape(*halved.shape, -1)[halved] *= 2
        start = window.columns.start - wider.columns.start
        return values[:, start : start + len(window.columns)]

    def read_parts(self, window: Window) -> PartArrays:
        assert self.scheme
        wider = self._in_whole_records(window)
        arrays, halved = self._read_records(wider)
        if halved is not None:
            raise self.data.fault("has the scale code 255, which only ggml takes for a number: convert it to f32 first")
        start, stop = (column - wider.columns.start for column in (window.columns.start, window.columns.stop))
        for part in parts_of(self.scheme):
            if part.per != "array":
                # Counted in the part's bytes or entries, for each record.
                items, values = arrays[part.name].shape[1], len(wider.columns)
                columns = slice(start * items // values, ceiling_divide(stop * items, values))
                arrays[part.name] = np.ascontiguousarray(arrays[part.name][:, columns])
        return arrays

    def read_part(self, part: Part, window: Window) -> Array:
        return self.read_parts(window)[part.name]

    def read_tensor_scale(self, matrix: int) -> np.float32:
        return super().read_tensor_scale(matrix) if "tensor_scale" in self.parts else np.float32(1)

    def _in_whole_records(self, window: Window) -> Window:
        length, columns = TENSOR_TYPES[self.data.dtype].length, window.columns
        return window._replace(columns=range(columns.start // length * length, round_up(columns.stop, length)))

    def _read_records(self, window: Window) -> tuple[PartArrays, Array | None]:
        """The parts, and which blocks have been given half their scale, if any have."""
        type = self.data.dtype
        arrays: PartArrays = from_records(type, window.shape, self._read(window))
        if type not in _HALVED_SCALES:
            return arrays, None
        scales, (code, half) = arrays["scales"], _HALVED_SCALES[type]
        halved = scales == code
        scales[halved] = half
        if type == "nvfp4":
            # To ggml these scales have no sign, and NaN's code is zero.
            scales &= 0x7F
            scales[scales == _E4M3_NAN] = 0
            arrays["tensor_scale"] = np.asarray(self.read_tensor_scale(window.matrix))
        return arrays, halved if halved.any() else None

    def write_parts(self, writer: Writer, window: Window, arrays: PartArrays) -> None:
        if self.data.dtype == "nvfp4" and arrays["scales"].view(np.uint8).max() > 0x80:
            raise CheckpointError(f"{self.name} has negative NVFP4 scales, which GGUF cannot hold: use another target")
        self._write(writer, window, to_records(self.data.dtype, window.shape, arrays))
        if "tensor_scale" in self.parts and window.rows.start == 0 and window.columns.start == 0:
            scale = arrays["tensor_scale"]
            writer.write(self.parts["tensor_scale"], scale, window.matrix * scale.nbytes)


@dataclass(frozen=True)
class UndecodedStorage(Storage):
    """A type that can only be copied."""

    def refusal(self, advice: str = "") -> CheckpointError:
        return self.data.fault(f"is {self.data.dtype.upper()}, which narrowcast cannot decode{advice}")

    def values(self, window: Window) -> Array:
        raise self.refusal()


@dataclass(frozen=True)
class ComputedStorage(Storage):
    """A short float32 vector that is in no file, since it follows from the config."""

    numbers: tuple[float, ...] = ()

    @property
    def is_rearranged(self) -> bool:
        return True

    def values(self, window: Window) -> Array:
        return np.array([self.numbers[window.columns.start : window.columns.stop]], np.float32)


def gguf_storage(name: str, data: Entry, tensor_scale: Entry | None = None, change: Change = UNCHANGED) -> Storage:
    if data.dtype in UNDECODED_TYPES:
        return UndecodedStorage(name, data.shape, None, None, {"data": data})
    if data.dtype not in GGML_TYPES:
        return PlainStorage(name, data.shape, data.float_format, None, {"data": data}, change=change)
    if change.alters_values:
        raise data.fault("is a norm, and must not be quantized")
    scheme = GGML_TYPES[data.dtype].scheme
    parts = {part.name: data for part in parts_of(scheme) if part.per != "array"}
    if tensor_scale:
        parts["tensor_scale"] = tensor_scale
    return RecordStorage(name, data.shape, scheme.element, scheme, parts, change=change)


def scale_name(weight: str, kind: str = "scale") -> str:
    """The name of an NVFP4 weight's tensor scale, or of its `input_scale`."""
    return f"{weight.removesuffix('.weight')}.{kind}"
