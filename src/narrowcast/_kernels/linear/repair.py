"""After another library's product: work out again each result that is not finite."""

from dataclasses import dataclass

from narrowcast._codecs.floats import is_nonfinite
from narrowcast._ir import memory
from narrowcast._ir.control import repeat, when
from narrowcast._ir.memory import Kernel
from narrowcast._ir.types import U32, U64, unsigned
from narrowcast._ir.values import Value, constant
from narrowcast._kernels.linear.product import Product, Sizes
from narrowcast._kernels.linear.results import careful_sum, store_result
from narrowcast._spec.formats import FloatFormat
from narrowcast._spec.numbers import ceiling_divide

RESULTS_IN_AN_ITEM = 16


@dataclass(frozen=True)
class Repair:
    product: Product
    is_regular: bool = False
    """Whether the results are aligned, and fill whole items."""
    thread_block: int = 1

    @property
    def buffers(self) -> tuple[str, ...]:
        """The last is "result" again. Each result is read through it before it is written."""
        return *self.product.buffers, "sums"

    @staticmethod
    def items(sizes: Sizes) -> int:
        return ceiling_divide(sizes.rows * sizes.outputs, RESULTS_IN_AN_ITEM)

    def kernel(self) -> Kernel:
        product, format = self.product, self.product.x
        assert isinstance(format, FloatFormat)
        outputs, itemsize = memory.number("outputs"), product.x.bits // 8
        first = memory.item(U64) * RESULTS_IN_AN_ITEM
        count = (memory.number("rows") * outputs - first).minimum(RESULTS_IN_AN_ITEM).convert(U32)
        sums = memory.load(
            "sums", unsigned(product.x.bits), RESULTS_IN_AN_ITEM, first * itemsize, count * itemsize, self.is_regular
        )

        def redo(turn: Value) -> list[Value]:
            place = first + turn.convert(U64)
            row, output = (place // outputs).convert(U32), (place % outputs).convert(U32)
            own = memory.load("sums", sums.type, 1, place * itemsize, constant(itemsize, U32), regular=True)
            return [
                when(is_nonfinite(own, format), [store_result(product, row, output, careful_sum(product, row, output))])
            ]

        effect = when(is_nonfinite(sums, format), [repeat(count, redo)])
        return Kernel("narrowcast_repair", self.buffers, Sizes._fields, (effect,), thread_block=self.thread_block)
