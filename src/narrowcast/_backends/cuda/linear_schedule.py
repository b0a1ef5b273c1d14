"""How a GPU cuts up a product. The cuts are the quickest of a search on an H100 and an H200."""

from typing import NamedTuple

from narrowcast._backends.cuda.linear_layout import Cut, Layout
from narrowcast._kernels.linear import fragments
from narrowcast._kernels.linear.product import Product, Sizes
from narrowcast._spec.formats import FLOAT32
from narrowcast._spec.numbers import ceiling_divide, next_power_of_two

_MOST_LINES = 64
_MOST_FUSED_ROWS = 128


class Machine(NamedTuple):
    capability: int
    """That of the code which is compiled: 90 is 9.0."""
    multiprocessors: int
    shared_bytes: int
    """The most that a thread block can have."""
    has_warpgroups: bool

    @property
    def has_clusters(self) -> bool:
        return self.capability >= 90


def fuses(rows: int, machine: Machine, library_is_quick: bool) -> bool:
    """Ampere was the first to multiply bfloat16 on tensor cores."""
    return machine.capability >= 80 and (rows <= _MOST_FUSED_ROWS or not library_is_quick)


def _cuts(lines: int, has_warpgroups: bool) -> list[Cut]:
    """From the most outputs in a thread block to the fewest. Clusters of more than two leave much of a GPU idle."""
    if lines <= 4:
        return [Cut(lines, 1, 1, 8), Cut(lines, 1, 1, 4)]
    if lines == 8:
        return [Cut(8, 4, 1, 4), Cut(8, 1, 2, 8), Cut(8, 1, 1, 8), Cut(8, 1, 1, 4)]
    if lines == 16:
        return [Cut(16, 4, 1, 4), Cut(16, 2, 1, 4, splits=2), Cut(16, 1, 2, 8), Cut(16, 2, 1, 4), Cut(16, 1, 1, 4)]
    narrow = [Cut(lines, 1, 2, 2), Cut(lines, 1, 2, 2, splits=2), Cut(lines, 1, 1, 4, splits=2)]
    runs = _MOST_LINES // lines
    if has_warpgroups:
        shapes = [(1, 8, 1, 1), (1, 8, 1, 2), (1, 4, 2, 2)]
        return [*(Cut(lines, *shape, runs, in_warpgroups=True) for shape in shapes), *narrow]
    return [Cut(lines, 2, 4, 2), Cut(lines, 1, 4, 2, runs=runs), Cut(lines, 1, 4, 2, splits=2, runs=runs), *narrow]


def _fits(layout: Layout, machine: Machine) -> bool:
    product, cut = layout
    sums = cut.output_tiles * max(cut.lines, 8) // 2 * (2 if product.x == FLOAT32 else 1)
    weights = cut.output_tiles * layout.run * fragments.weight_term_count(product)
    has_registers = sums + weights + 40 <= min(255, 2**16 // layout.threads)
    return has_registers and layout.shared_bytes <= machine.shared_bytes and (cut.splits == 1 or machine.has_clusters)


def _rounds(layout: Layout, sizes: Sizes, machine: Machine) -> int:
    """The thread blocks of the busiest multiprocessor."""
    across, down, layers = layout.grid(sizes)
    return ceiling_divide(across * down * layers, machine.multiprocessors)


def _cost(layout: Layout, sizes: Sizes, machine: Machine) -> int:
    """A line of x takes about as long as a row of the weight. Starting, and meeting in a cluster, count as columns."""
    cut = layout.cut
    steps = ceiling_divide(sizes.columns, layout.step * cut.splits)
    columns = steps * layout.step + (256 if cut.splits == 1 else 768)
    return _rounds(layout, sizes, machine) * (layout.outputs + cut.lines + 4) * columns


def layout_for(product: Product, sizes: Sizes, machine: Machine) -> Layout:
    lines = min(max(next_power_of_two(sizes.rows * fragments.x_term_count(product)), 2), _MOST_LINES)
    while True:
        layouts = [Layout(product, cut) for cut in _cuts(lines, machine.has_warpgroups)]
        if fitting := [layout for layout in layouts if _fits(layout, machine)]:
            break
        lines //= 2
    layout = min(fitting, key=lambda layout: _cost(layout, sizes, machine))
    # Three stages are worth fewer thread blocks at a time. More than three are not.
    room = machine.shared_bytes // min(_rounds(layout, sizes, machine), 4)
    stages = min(max(room // layout.stage_bytes, 3), 6, machine.shared_bytes // layout.stage_bytes)
    return Layout(product, layout.cut._replace(stages=stages))
