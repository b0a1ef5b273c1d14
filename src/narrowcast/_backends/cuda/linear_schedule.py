"""How a GPU cuts up a product."""

from narrowcast._backends.cuda.linear_layout import Cut, Layout
from narrowcast._kernels.linear import fragments
from narrowcast._kernels.linear.product import Product, Sizes
from narrowcast._spec.numbers import next_power_of_two


def layout_for(product: Product, sizes: Sizes, multiprocessors: int, has_clusters: bool) -> Layout:
    lines = min(next_power_of_two(sizes.rows * fragments.x_term_count(product)), 64)
    return Layout(product, Cut(lines, 1, 4, 2, 2 if has_clusters else 1, stages=2, in_warpgroups=has_clusters and lines > 8))


def fuses(rows: int, capability: int, library_is_quick: bool) -> bool:
    """Ampere was the first to multiply bfloat16 on tensor cores."""
    return capability >= 80 and (rows <= 128 or not library_is_quick)
