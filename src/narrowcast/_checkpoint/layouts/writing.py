"""What several layouts share in arranging a tensor to be written."""

import functools
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from narrowcast._checkpoint.containers.base import Entry
from narrowcast._checkpoint.layouts.base import FLOAT_SCALES, UnfitError
from narrowcast._checkpoint.models.model import Model, Role
from narrowcast._checkpoint.tensors.storage import Storage
from narrowcast._checkpoint.tensors.tensor import Tensor, swapped
from narrowcast._checkpoint.tensors.windows import block_sides, count_blocks, grid_of
from narrowcast._spec.formats import E8M0, Format, IntFormat, built_in_name
from narrowcast._spec.parts import parts_of
from narrowcast._spec.schemes import FittedScheme, Scheme


def new_storage(
    name: str, shape: tuple[int, ...], scheme: Scheme, data: Entry, names: Mapping[str, str], **options: Any
) -> Storage:
    """A storage to write. `names` has the name of the entry for each part but `data`. `options` are its fields.

    Each part has its own dtype, but E8M0 and integers are bytes. Each matrix of a stack has its own values.
    """
    parts = {"data": data}
    for part, dtype, part_shape in _further_parts(scheme, shape):
        parts[part] = Entry(names[part], dtype, part_shape)
    return Storage(name, shape, scheme.element, scheme, parts, **options)


@functools.lru_cache(1024)
def _further_parts(scheme: Scheme, shape: tuple[int, ...]) -> list[tuple[str, str, tuple[int, ...]]]:
    """The name, dtype and shape of each part but `data`."""
    grid = grid_of(shape)
    _, rows, columns = count_blocks(grid, block_sides(scheme, grid))
    shapes = {"block": (*shape[:-2], rows, columns), "array": (*shape[:-2], 1)}
    # Equal schemes share this result, so it must not show a name that a user gave a format.
    return [(part.name, _dtype_of(part.format), shapes[part.per]) for part in parts_of(scheme) if part.name != "data"]


def _dtype_of(format: Format) -> str:
    return "uint8" if format == E8M0 or isinstance(format, IntFormat) else str(built_in_name(format))


def with_block_parts_reshaped(storage: Storage, shape: tuple[int, ...]) -> Storage:
    """For a scheme with one block in each matrix, for which every layout has its own shape."""
    assert storage.scheme
    parts = dict(storage.parts)
    for part in parts_of(storage.scheme):
        if part.per == "block":
            parts[part.name] = replace(parts[part.name], shape=shape)
    return replace(storage, parts=parts)


def linear_pieces(tensor: Tensor, model: Model) -> tuple[list[str], tuple[int, ...], bool]:
    """For layouts that describe linear modules: the pieces' names and their shape, and whether they are transposed."""
    transposed = bool(model.is_transposed(tensor))
    shape = swapped(tensor.shape) if transposed else tensor.shape
    if model.role(tensor) == Role.EXPERTS:
        if names := model.separate_experts(tensor):
            return names, (shape[0] * shape[1] // len(names), shape[2]), transposed
        return [tensor.name], shape, transposed
    if len(shape) != 2 or not tensor.name.endswith(".weight"):
        raise UnfitError("it is not the weight of a linear module")
    if transposed:
        raise UnfitError("it is a Conv1D weight, stored transposed, which only --layout narrowcast can describe")
    if model.is_tied(tensor):
        raise UnfitError("the embedding and the output head are tied")
    return [tensor.name], shape, False


def linear_matrices(tensor: Tensor, model: Model) -> tuple[list[str], tuple[int, ...], bool]:
    """As `linear_pieces`, for layouts that have no place for an embedding or a stack either."""
    names, shape, transposed = linear_pieces(tensor, model)
    check_not_embedding(tensor, model)
    if len(shape) == 3:
        raise UnfitError("it is a stack of experts that cannot be cut into linear modules")
    return names, shape, transposed


def is_plain_integer_scheme(scheme: Scheme) -> bool:
    """Whether it has signed integers, or unsigned ones with zero points of their own width.

    ggml's schemes are not among them: each name stands for float16 scales exactly, which only its own files have.
    """
    element = scheme.element
    if isinstance(scheme, FittedScheme):
        return scheme.zero_point == element == IntFormat(element.bits, signed=False)
    return element == IntFormat(element.bits)


def check_not_embedding(tensor: Tensor, model: Model) -> None:
    if model.role(tensor) == Role.EMBEDDING:
        raise UnfitError("it is an embedding, and this layout describes only linear modules")


def check_whole_groups(shape: tuple[int, ...], scheme: Scheme) -> None:
    if scheme.block and scheme.block[0] == 1 and scheme.block[1] > 0 and shape[-1] % scheme.block[1]:
        fitting = math.gcd(shape[-1], scheme.block[1])
        # Microscaled groups have one size only.
        hint = f" (--block 1x{fitting} would fit)" if fitting >= 16 and scheme.scale in FLOAT_SCALES else ""
        raise UnfitError(f"its width, {shape[-1]}, is no multiple of the group size, {scheme.block[1]}{hint}")
