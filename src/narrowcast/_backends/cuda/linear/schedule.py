"""How a GPU cuts up a product. The cuts are the quickest of a search on an H100 and an H200."""

from typing import NamedTuple

from narrowcast._backends.cuda.linear.layout import Cut, Layout
from narrowcast._kernels.linear import fragments
from narrowcast._kernels.linear.product import Product, Sizes
from narrowcast._spec.formats import FLOAT32
from narrowcast._spec.numbers import ceiling_divide, next_power_of_two

_MOST_LINES = 64
_MOST_FUSED_LINES = 192
_LONG_ROW = 8192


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


def fuses(product: Product, rows: int, machine: Machine, library_is_quick: bool) -> bool:
    """Ampere was the first to multiply bfloat16 on tensor cores."""
    lines = rows * fragments.x_term_count(product)
    return machine.capability >= 80 and (lines <= _MOST_FUSED_LINES or not library_is_quick)


def _cuts(lines: int, is_eight_bit: bool, has_long_rows: bool, has_clusters: bool, has_warpgroups: bool) -> list[Cut]:
    """From the most outputs in a thread block to the fewest. Clusters of more than two leave much of a GPU idle."""
    # A run of 8-bit codes has half the columns.
    runs = 2 if is_eight_bit else 1
    if lines <= 4:
        return [Cut(lines, 2, 1, 8, runs=2 if has_long_rows else runs), Cut(lines, 1, 1, 8), Cut(lines, 1, 1, 4)]
    if lines == 8:
        return [Cut(8, 4, 1, 4), Cut(8, 1, 2, 8, runs=runs), Cut(8, 1, 1, 8), Cut(8, 1, 1, 4)]
    if lines == 16:
        middle = Cut(16, 2, 1, 4, splits=2, runs=runs) if has_long_rows and has_clusters else Cut(16, 1, 2, 8)
        return [Cut(16, 4, 1, 4), middle, Cut(16, 1, 1, 4)]
    if not has_warpgroups:
        wide = Cut(lines, 2, 4, 2)
    elif lines == 32:
        wide = Cut(32, 1, 8, 1, runs=2 * runs, in_warpgroups=True)
    elif is_eight_bit:
        wide = Cut(64, 1, 8, 2, runs=2, in_warpgroups=True)
    else:
        wide = Cut(64, 1, 8, 1, splits=2, in_warpgroups=True)
    middle = Cut(lines, 1, 4, 2, runs=2 if lines == 32 else runs, in_warpgroups=has_warpgroups)
    return [wide, middle, middle._replace(splits=2), Cut(lines, 1, 2, 2), Cut(lines, 1, 1, 4, splits=2)]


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


def _stages(layout: Layout, sizes: Sizes, machine: Machine) -> int:
    """More than three take the room of other thread blocks, which is only sometimes wanted."""
    rounds = _rounds(layout, sizes, machine)
    # Thread blocks that start early go wherever there is room. A third on some multiprocessors leaves others with one.
    leaves_room_for_a_third = 3 * 3 * layout.stage_bytes <= machine.shared_bytes
    wanted = 4 if rounds == 1 or (rounds == 2 and leaves_room_for_a_third) else 3
    return min(wanted, machine.shared_bytes // layout.stage_bytes)


def layout_for(product: Product, sizes: Sizes, machine: Machine) -> Layout:
    lines = min(next_power_of_two(sizes.rows * fragments.x_term_count(product)), _MOST_LINES)
    is_eight_bit, has_long_rows = product.scheme.element.bits == 8, sizes.columns >= _LONG_ROW
    while True:
        cuts = _cuts(lines, is_eight_bit, has_long_rows, machine.has_clusters, machine.has_warpgroups)
        if fitting := [Layout(product, cut) for cut in cuts if _fits(Layout(product, cut), machine)]:
            break
        lines //= 2
    layout = min(fitting, key=lambda layout: _cost(layout, sizes, machine))
    return Layout(product, layout.cut._replace(stages=_stages(layout, sizes, machine)))
