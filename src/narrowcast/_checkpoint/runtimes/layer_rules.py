"""The shapes that runtimes' kernels take, on one GPU. Each rule gives the reason why a layer does not fit, or None."""

from collections.abc import Sequence

from narrowcast._checkpoint.models.model import Model, module_of
from narrowcast._checkpoint.tensors.storage import Storage
from narrowcast._spec.numbers import round_up

_TILE = 128


def fused_tiles(matrices: Sequence[Storage], model: Model) -> str | None:
    """Activations are cut into whole groups, and no tile may span two fused matrices."""
    if (width := matrices[0].grid.columns) % _TILE:
        return f"its kernels for tiles need a width that is a multiple of {_TILE}, not {width}"
    for matrix in matrices[:-1]:
        if matrix.grid.rows % _TILE:
            return f"it fuses these matrices, so their {matrix.grid.rows} rows would have to be whole tiles"
    return None


def whole_tiles(matrices: Sequence[Storage], model: Model) -> str | None:
    for matrix in matrices:
        if matrix.grid.rows % _TILE or matrix.grid.columns % _TILE:
            return f"its kernels for experts need whole tiles, not {matrix.grid.rows} x {matrix.grid.columns}"
    return None


def equal_tiles(matrices: Sequence[Storage], model: Model) -> str | None:
    """transformers works the tile out from the shapes of the weight and its scales."""
    for matrix in matrices:
        (_, rows, columns), (tile_rows, tile_columns) = matrix.grid, matrix.sides
        if rows % tile_rows or columns % tile_columns:
            return f"it refuses or misreads partial tiles in this layout, as a matrix of {rows} x {columns} has"
    return None


def unpadded_marlin(matrices: Sequence[Storage], model: Model) -> str | None:
    """SGLang pads a Marlin layer's outputs to 64, and then needs a tile of 64 x 128 or 128 x 64."""
    rows, columns = sum(matrix.grid.rows for matrix in matrices), matrices[0].grid.columns
    padded_rows = round_up(rows, 64)
    if columns % 64 or (padded_rows % 128 and columns % 128):
        return f"its Marlin kernel has no tile for a layer of {rows} x {columns}"
    return None


def unpadded_marlin_experts(matrices: Sequence[Storage], model: Model) -> str | None:
    down_projections = model.architecture.endings("down_projections")
    for matrix in matrices:
        _, rows, columns = matrix.grid
        is_down = module_of(matrix.name).endswith(down_projections)
        hidden, inner = (rows, columns) if is_down else (columns, rows)
        if hidden % 128 or inner % 64:
            return f"its Marlin kernel has no tile for experts of {rows} x {columns}"
    return None


def rotary_rows(matrices: Sequence[Storage], model: Model) -> str | None:
    """vLLM reorders the rows of Mistral's q and k within each head. It moves neither packed weights nor scales."""
    permuted = tuple(f".{name}" for name in model.architecture.listed("permuted", "vllm"))
    head_size = next(iter(model.settings("head_dim")), None)
    for matrix in matrices:
        if module_of(matrix.name).endswith(permuted):
            has_one_row_of_scales = matrix.block_grid.rows == 1
            scales_cover_heads = isinstance(head_size, int) and head_size > 0 and matrix.sides[0] % head_size == 0
            if matrix.data.name != matrix.name or not (has_one_row_of_scales or scales_cover_heads):
                return "it reorders the rows of wq and wk, and would leave these codes or scales behind"
    return None
