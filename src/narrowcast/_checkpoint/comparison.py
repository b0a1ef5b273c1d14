"""Comparing two checkpoints by the values that they decode to."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from narrowcast._api.elements import cast
from narrowcast._checkpoint.containers.reading import Array
from narrowcast._checkpoint.disk.user_input import PathLike, checked_path
from narrowcast._checkpoint.gguf.reading import hugging_face_tensors, read_any_checkpoint
from narrowcast._checkpoint.sources.gguf_files import GgufSource
from narrowcast._checkpoint.sources.opening import by_prefix, open_model
from narrowcast._checkpoint.tensors.difference import Difference, difference, overall_error, total_difference
from narrowcast._checkpoint.tensors.parallel import for_each_window
from narrowcast._checkpoint.tensors.scheme_names import stored_encoding_name
from narrowcast._checkpoint.tensors.tensor import Tensor, flattened
from narrowcast._checkpoint.tensors.windows import MOST_VALUES, Window, areas, windows
from narrowcast._errors import CheckpointError
from narrowcast._settings import get_num_threads
from narrowcast._spec.formats import FLOAT64


@dataclass(frozen=True)
class Side:
    """One of the two checkpoints."""

    given: PathLike
    name: str
    """Its model id, or the base name of its path."""
    tensors: dict[str, Tensor]
    gguf: GgufSource | None = None

    def in_terms_of(self, other: "Side") -> "Side":
        """Beside the model that it came from, a GGUF file's tensors take that model's names and order of rows."""
        if not self.gguf or other.gguf or self.tensors.keys() & other.tensors.keys():
            return self
        renamed, rest = hugging_face_tensors(self.gguf, self.tensors, other.tensors)
        return replace(self, tensors=renamed | rest)

    def main_encoding(self, names: Iterable[str]) -> str:
        """The scheme or format that holds most of the values in these tensors."""
        sizes: Counter[str] = Counter()
        for name in names:
            sizes[stored_encoding_name(self.tensors[name])] += self.tensors[name].size
        return sizes.most_common(1)[0][0]


def compare(a: PathLike, b: PathLike) -> dict[str, Any]:
    """Return what `narrowcast compare --json` prints: the error of `b` against `a`, in all and for each tensor.

    Each is a .safetensors or .gguf file, a model or pipeline folder, or a Hugging Face model id. Tensors are matched by
    their original names, which in a pipeline are `component/name`.
    """
    checked_path("a", a)
    checked_path("b", b)
    return measure(*read_sides(a, b))


def read_sides(a: PathLike, b: PathLike) -> tuple[Side, Side]:
    first, second = _read_side(a), _read_side(b)
    return first.in_terms_of(second), second.in_terms_of(first)


def _read_side(src: PathLike) -> Side:
    model = open_model(src, weights_only=True)
    tensors = {
        prefix + name: tensor
        for prefix, source in by_prefix(model).items()
        for name, tensor in read_any_checkpoint(source).tensors.items()
    }
    return Side(src, model.origin.name, tensors, model if isinstance(model, GgufSource) else None)


def measure(a: Side, b: Side) -> dict[str, Any]:
    first, second = a.tensors, b.tensors
    common = sorted(first.keys() & second.keys())
    pairs = {name: flattened(first[name], second[name]) for name in common if first[name].shape == second[name].shape}
    if not pairs:
        raise CheckpointError(f"{a.given} and {b.given} have no tensor of the same name and shape")
    by_window: dict[str, list[Difference]] = {name: [] for name in pairs}

    def work(name: str, window: Window) -> None:
        before, after = (tensor.values(window, pairs[name][1].transposed) for tensor in pairs[name])
        if np.iscomplexobj(before) or np.iscomplexobj(after):
            before, after = _planes(before), _planes(after)
        by_window[name].append(difference(before, after))

    def items() -> Iterator[tuple[str, Window]]:
        for name, (before, after) in pairs.items():
            piece = after.pieces[0]
            # With swapped axes a window is a strip of the other tensor's columns, so the fewer the better.
            is_strip = (
                before.transposed != after.transposed or before.pieces[0].lies_transposed or piece.lies_transposed
            )
            values = MOST_VALUES if is_strip else None
            for area in areas(after.grid, piece.grid.rows):
                for window in windows(area, piece.sides, values):
                    yield name, window

    for_each_window(items(), work, get_num_threads())
    differences = {name: total_difference(changes) for name, changes in by_window.items()}
    return {
        "relative_error": overall_error(differences),
        "tensors": {name: change.relative_error for name, change in differences.items()},
        "nonfinite": {name: change.nonfinite for name, change in differences.items() if change.nonfinite},
        "only_in_a": sorted(first.keys() - second.keys()),
        "only_in_b": sorted(second.keys() - first.keys()),
        "different_shapes": [name for name in common if name not in pairs],
    }


def _planes(values: Array) -> Array:
    """The real parts, and then the imaginary ones."""
    if np.iscomplexobj(values):
        return np.stack([values.real, values.imag])
    return np.stack([cast(values, FLOAT64), np.zeros(values.shape)])
