"""Transposing a small matrix that is held in lanes."""

from collections.abc import Sequence

from narrowcast._ir.values import Value, concatenate, shuffle


def columns_to_rows(columns: Sequence[Value]) -> Value:
    """The matrix that has these columns, row by row."""
    side = columns[0].lanes
    if len(columns) % side:
        return shuffle(columns, [column * side + row for row in range(side) for column in range(len(columns))])
    # Laid end to end like this, the columns make a line of squares, each of which has to be transposed in place.
    return concatenate(_transposed_squares([concatenate(columns[first::side]) for first in range(side)]))


def rows_to_columns(matrix: Value, rows: int) -> list[Value]:
    """The reverse of `columns_to_rows`."""
    count = matrix.lanes // rows
    if count % rows:
        return [matrix[column::count] for column in range(count)]
    lines = _transposed_squares([matrix[row * count : (row + 1) * count] for row in range(rows)])
    return [lines[column % rows][column - column % rows :][:rows] for column in range(count)]


def _transposed_squares(lines: list[Value]) -> list[Value]:
    """n vectors, as a line of n x n squares, with each square transposed.

    Each round zips vector i with vector i + n/2. Where a square's side is 16 bytes, that is one `punpck` or `zip`.
    """
    side, lanes = len(lines), lines[0].lanes
    half = side // 2

    def zipped(first: Value, second: Value, start: int) -> Value:
        sources = [square + start + lane for square in range(0, lanes, side) for lane in range(half)]
        return shuffle([first, second], [source + offset for source in sources for offset in (0, lanes)])

    for _ in range(side.bit_length() - 1):
        lines = [zipped(lines[line], lines[line + half], start) for line in range(half) for start in (0, half)]
    return lines


def deinterleave(value: Value, count: int) -> list[Value]:
    """`[value[start::count] for start in range(count)]`, for a power of two.

    Each round unzips pairs of short vectors. LLVM would make several times as many shuffles of the long one.
    """
    lanes = value.lanes // count
    vectors = [value[start : start + lanes] for start in range(0, value.lanes, lanes)]
    for _ in range(count.bit_length() - 1):
        pairs = list(zip(vectors[0::2], vectors[1::2], strict=True))
        vectors = [shuffle(pair, range(start, 2 * lanes, 2)) for start in (0, 1) for pair in pairs]
    return vectors
