"""A model's tensor under its original name and shape, however a layout has transposed it or cut it up."""

import json
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from narrowcast._checkpoint.containers.base import Entry, Header, are_counts
from narrowcast._checkpoint.containers.reading import Array
from narrowcast._checkpoint.tensors.storage import Storage
from narrowcast._checkpoint.tensors.windows import Grid, Window, grid_of
from narrowcast._errors import CheckpointError
from narrowcast._spec.formats import Format
from narrowcast._spec.schemes import Scheme

ORIGINS_KEY = "narrowcast.origins"


@dataclass(frozen=True, slots=True)
class Tensor:
    name: str
    shape: tuple[int, ...]
    pieces: tuple[Storage, ...]
    """They have one shape, and hold the rows of `grid` in order. Only experts that were cut up have several."""
    transposed: bool = False
    """Whether the pieces have the last two axes of `shape` swapped. Windows count as the pieces do."""

    @property
    def format(self) -> Format | None:
        return self.pieces[0].format

    @property
    def scheme(self) -> Scheme | None:
        return self.pieces[0].scheme

    @property
    def entries(self) -> list[Entry]:
        return [entry for piece in self.pieces for entry in piece.entries]

    @property
    def nbytes(self) -> int:
        return sum(piece.nbytes for piece in self.pieces)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def grid(self) -> Grid:
        return grid_of(swapped(self.shape) if self.transposed else self.shape)

    def locate(self, window: Window) -> tuple[Storage, Window]:
        """The piece in which a window starts, and as much of the window as lies there."""
        if len(self.pieces) == 1:
            return self.pieces[0], window
        matrices, height, _ = self.pieces[0].grid
        index, row = divmod(window.matrix * self.grid.rows + window.rows.start, matrices * height)
        matrix, row = divmod(row, height)
        return self.pieces[index], Window(matrix, range(row, min(row + len(window.rows), height)), window.columns)

    def values(self, window: Window, transposed: bool) -> Array:
        """The values of a window of another tensor that has this shape, and is `transposed` or not."""
        if transposed != self.transposed:
            return transpose(self.values(window.transposed(), self.transposed))
        piece, local = self.locate(window)
        if rest := window.rows[len(local.rows) :]:
            return np.concatenate([piece.values(local), self.values(window._replace(rows=rest), transposed)])
        return piece.values(local)


def whole(piece: Storage) -> Tensor:
    return Tensor(piece.name, piece.shape, (piece,))


def swapped(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (*shape[:-2], shape[-1], shape[-2])


def transpose(matrix: Array) -> Array:
    """A contiguous transpose, made in bands that stay in cache, and as integers, which NumPy moves fastest."""
    source = matrix.view(f"u{matrix.itemsize}")
    result = np.empty(matrix.shape[::-1], source.dtype)
    for start in range(0, len(matrix), 256):
        result[:, start : start + 256] = source[start : start + 256].T
    return result.view(matrix.dtype)


def flattened(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Both tensors as one long row where neither has blocks: many small matrices would make many small windows."""
    for tensor in (first, second):
        if tensor.scheme or tensor.pieces[0].is_rearranged or tensor.pieces[0].data.size != tensor.size:
            return first, second
    first, second = (whole(replace(tensor.pieces[0], shape=(tensor.size,))) for tensor in (first, second))
    return first, second


def origins_metadata(tensors: Iterable[Tensor]) -> dict[str, str]:
    """Header metadata from which `restore_origins` can undo what was done to these tensors' names and axes."""
    origins = {
        tensor.name: {
            "pieces": [piece.name for piece in tensor.pieces],
            "shape": tensor.shape,
            "transposed": tensor.transposed,
        }
        for tensor in tensors
        if tensor.pieces[0].name != tensor.name or tensor.transposed
    }
    return {ORIGINS_KEY: json.dumps({"version": 1, "tensors": origins})} if origins else {}


def restore_origins(tensors: dict[str, Tensor], header: Header) -> None:
    """Put together what one file's metadata describes. `tensors` is keyed by the names of the pieces."""
    if ORIGINS_KEY not in header.metadata:
        return
    try:
        record = json.loads(header.metadata[ORIGINS_KEY])
        if record["version"] != 1:
            raise ValueError(f"version {record['version']} needs a newer narrowcast")
        for name, origin in record["tensors"].items():
            pieces = tuple(tensors.pop(piece).pieces[0] for piece in origin["pieces"])
            tensor = Tensor(name, tuple(origin["shape"]), pieces, origin["transposed"])
            _, rows, columns = pieces[0].grid
            if not (
                are_counts(origin["shape"])
                and len({(piece.shape, piece.scheme) for piece in pieces}) == 1
                and len(pieces) * math.prod(pieces[0].shape) == tensor.size
                and tensor.grid.columns == columns
                and tensor.grid.rows % rows == 0
                and (len(pieces) > 1 or tensor.grid.rows == rows)
                and name not in tensors
            ):
                raise ValueError(f"the pieces of {name} do not make up its shape")
            tensors[name] = tensor
    except (ValueError, LookupError, TypeError, AttributeError, ZeroDivisionError) as error:
        raise CheckpointError(f"{header.path}: the {ORIGINS_KEY} metadata cannot be used: {error}") from None
