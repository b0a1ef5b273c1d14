"""Arrays larger than a binding: a dispatch takes a range of items, and binds the bytes that they reach."""

from collections.abc import Mapping

from narrowcast._errors import BackendError
from narrowcast._ir import memory
from narrowcast._ir.graph import in_order, rewrite
from narrowcast._ir.memory import Kernel, is_access
from narrowcast._ir.types import U32
from narrowcast._ir.values import Value, node

Range = tuple[int, int]
"""The least and the greatest value."""


def rebased(kernel: Kernel) -> Kernel:
    """The kernel with its items counted from `first_item`, and each buffer's offsets from `start_of_NAME`."""

    def rule(value: Value) -> Value | None:
        if value.operation == "item":
            return memory.number("first_item", value.type) + memory.item(U32).convert(value.type)
        if not is_access(value):
            return None
        if value.operation == "store_maximum" and value.attribute.size > 4:
            raise BackendError(
                "WebGPU has no 64-bit atomics, so overflow='raise' there takes under 2 GiB: convert in parts"
            )
        offset = value.operands[0].convert(U32) - memory.number(f"start_of_{value.attribute.buffer}", U32)
        return node(value.operation, value.type, value.lanes, (offset, *value.operands[1:]), value.attribute)

    numbers = ("item_count", "first_item", *(f"start_of_{name}" for name in kernel.buffers), *kernel.numbers)
    return kernel._replace(effects=rewrite(kernel.effects, rule), numbers=numbers)


class Reach:
    """Bounds a kernel's offsets by interval arithmetic, so that no kernel has to describe its own footprint."""

    def __init__(self, kernel: Kernel) -> None:
        ordered = in_order(kernel.effects)
        self._accesses = [value for value in ordered if is_access(value)]
        self._counts = {value.attribute.name: value.operands[0] for value in ordered if value.operation == "loop"}
        self._needed = in_order([*self._counts.values(), *(access.operands[0] for access in self._accesses)])

    def __call__(self, items: Range, numbers: Mapping[str, int]) -> dict[str, Range]:
        """The first and last byte of each buffer that these items may touch."""
        known: dict[Value, Range] = {}
        for value in self._needed:
            if value.operation == "counter":
                known[value] = 0, max(known[self._counts[value.attribute[0]]][1] - 1, 0)
            else:
                known[value] = items if value.operation == "item" else _bounds(value, known, numbers)
        spans: dict[str, Range] = {}
        for access in self._accesses:
            (least, most), name = known[access.operands[0]], access.attribute.buffer
            first, last = spans.get(name, (least, 0))
            spans[name] = min(first, least), max(last, most + access.attribute.size - 1)
        return spans


def _bounds(value: Value, known: Mapping[Value, Range], numbers: Mapping[str, int]) -> Range:
    if value.operation in ("constant", "number"):
        number = value.attribute[0] if value.operation == "constant" else numbers[value.attribute]
        return number, number
    if value.operation in ("convert", "after"):
        return known[value.operands[0]]
    if len(value.operands) == 2:
        # The first operand lies from a to b, and the second from c to d.
        (a, b), (c, d) = (known[operand] for operand in value.operands)
        match value.operation:
            case "add":
                return a + c, b + d
            case "subtract" | "saturating_subtract":
                return max(a - d, 0), max(b - c, 0)
            case "multiply":
                return a * c, b * d
            case "divide":
                return a // d, b // c
            case "remainder":
                return (a % c, b % c) if c == d and a // c == b // c else (0, d - 1)
            case "minimum":
                return min(a, c), min(b, d)
    return 0, value.type.mask
