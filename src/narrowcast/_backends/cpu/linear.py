"""How a CPU cuts up a product."""

import os

from narrowcast._backends.cpu.target import Processor
from narrowcast._codecs import unordered
from narrowcast._kernels.linear.product import Product, Sizes
from narrowcast._kernels.linear.vectors import Decoder, Multiply, Stage
from narrowcast._spec.formats import Format


def _decoder(element: Format, processor: Processor) -> Decoder:
    target, register_bytes = processor.target, processor.byte_shuffle.register_bytes
    lanes = register_bytes // 4
    if element.bits in (2, 4) and target.table_bits:
        decode = unordered.by_word_table if target.word_tables else unordered.by_byte_tables
        return Decoder(decode, element, lanes, int(os.environ.get("STEP", 1)) * 8 * register_bytes // element.bits)
    decode = unordered.by_halves if unordered.halves_suit(element) else unordered.in_order
    return Decoder(decode, element, lanes, int(os.environ.get("STEP", 1)) * 8 * lanes)


def works_for(product: Product, sizes: Sizes, processor: Processor) -> tuple[Stage, Multiply]:
    decoder = _decoder(product.scheme.element, processor)
    rows = min(sizes.rows + sizes.rows // 3, int(os.environ.get("ROWS", 4)))
    outputs = int(os.environ.get("OUTPUTS", 2))
    is_ragged = sizes.columns % decoder.step != 0
    return Stage(product, decoder), Multiply(product, decoder, rows, outputs, is_ragged, processor.target.multiply_add)
