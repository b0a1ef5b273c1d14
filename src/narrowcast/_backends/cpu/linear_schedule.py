"""How a CPU cuts up a product."""

from narrowcast._backends.cpu.target import Processor
from narrowcast._codecs import tables, unordered
from narrowcast._kernels.linear.product import Product, Sizes
from narrowcast._kernels.linear.results import scales_each_sum
from narrowcast._kernels.linear.staging import Staging
from narrowcast._kernels.linear.vectors import Multiply
from narrowcast._spec.formats import E4M3
from narrowcast._spec.numbers import next_power_of_two


def fuses(rows: int, processor: Processor, library_is_quick: bool) -> bool:
    """With more rows, the library's product makes up for decoding the whole weight first."""
    if library_is_quick:
        return rows <= 32
    return rows <= (256 if "avx512bw" in processor.features else 64)


def _staging(product: Product, columns: int, rows: int, processor: Processor) -> Staging:
    element, target = product.scheme.element, processor.target
    register_bytes = processor.byte_shuffle.register_bytes
    lanes = register_bytes // 4
    if element.bits in (2, 4) and target.table_bits and (target.word_tables or tables.fits_bfloat16(element)):
        decode = unordered.by_word_table if target.word_tables else unordered.by_byte_tables
        step = 8 * register_bytes // element.bits
    else:
        decode = unordered.by_halves if unordered.halves_suit(element) else unordered.in_order
        step = 8 * lanes
    # A longer step shares the work on its scales, but a row that ends within a step wastes the rest of it.
    if rows == 1 and not scales_each_sum(product) and columns % (2 * step) == 0:
        step *= 2
    # E4M3 takes a dozen instructions to decode. Where a vector meets few blocks, loading each factor is quicker.
    has_table = product.scheme.scale == E4M3 and lanes <= 8 and product.shared_columns(step) >= 16
    return Staging(product, decode, lanes, step, has_table)


def multiply_for(product: Product, sizes: Sizes, processor: Processor) -> Multiply:
    """An item has as many sums as the registers hold. Several rows of the weight also keep more reads in flight."""
    has_32_registers = bool(processor.features & {"avx512bw", "neon"})
    rows = min(next_power_of_two(sizes.rows), 8 if has_32_registers else 4)
    # Each part of each row is a stream of its own, and too many outrun the processor's prefetcher.
    outputs = 4 if has_32_registers and rows == 1 and len(product.block_parts) <= 1 else 2
    staging = _staging(product, sizes.columns, rows, processor)
    return Multiply(staging, rows, outputs, sizes.columns % staging.step != 0, processor.target.multiply_add)
