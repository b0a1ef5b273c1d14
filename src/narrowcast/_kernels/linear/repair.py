"""After another library's product: work out again each result that is not finite."""

from narrowcast._codecs.floats import is_nonfinite
from narrowcast._ir import memory
from narrowcast._ir.control import repeat, when
from narrowcast._ir.memory import Kernel
from narrowcast._ir.types import U32, U64, unsigned
from narrowcast._ir.values import Value, constant
from narrowcast._kernels.linear.product import Product, Sizes
from narrowcast._kernels.linear.results import careful_sum, store_result
from narrowcast._spec.formats import FloatFormat

RESULTS_IN_AN_ITEM = 16


def repair_kernel(product: Product, is_regular: bool, threads: int) -> Kernel:
    """It reads the results as "sums". If `is_regular`, they are aligned, and fill whole items."""
    format = product.x
    assert isinstance(format, FloatFormat)
    outputs, itemsize = memory.number("outputs"), product.x.bits // 8
    first = memory.item(U64) * RESULTS_IN_AN_ITEM
    count = (memory.number("rows") * outputs - first).minimum(RESULTS_IN_AN_ITEM).convert(U32)
    sums = memory.load(
        "sums", unsigned(product.x.bits), RESULTS_IN_AN_ITEM, first * itemsize, count * itemsize, is_regular
    )

    def redo(turn: Value) -> list[Value]:
        place = first + turn.convert(U64)
        row, output = (place // outputs).convert(U32), (place % outputs).convert(U32)
        own = memory.load("sums", sums.type, 1, place * itemsize, constant(itemsize, U32), regular=True)
        return [
            when(is_nonfinite(own, format), [store_result(product, row, output, careful_sum(product, row, output))])
        ]

    effect = when(is_nonfinite(sums, format), [repeat(count, redo)])
    return Kernel("narrowcast_repair", (*product.buffers, "sums"), Sizes._fields, (effect,), thread_block=threads)
