"""Word graphs as WGSL."""

from collections.abc import Container, Mapping, Sequence

from narrowcast._backends.scalar_printer import ScalarPrinter
from narrowcast._ir.graph import in_order
from narrowcast._ir.memory import Kernel, is_access, updated_buffers
from narrowcast._ir.types import BOOL, F32, S32, U32, Type
from narrowcast._ir.values import Value
from narrowcast._lowering.soft_floats import Routine
from narrowcast._spec.numbers import ceiling_divide

WORKGROUP_SIZE = 64
GRID_WIDTH = 2**15
_TYPE_NAMES = {U32: "u32", F32: "u32", S32: "i32", BOOL: "bool"}
_FUNCTIONS = {"minimum": "min", "maximum": "max", "leading_zeros": "countLeadingZeros"}

_HELPERS = """
// The bits of a word whose first byte is `start`, that lie from byte `first` up to byte `end`.
fn mask_of(start: u32, first: u32, end: u32) -> u32 {
    let low = min(max(first, start) - start, 4u);
    let high = min(max(end, start) - start, 4u);
    return select(0u, (0xffffffffu >> ((32u - 8u * high) & 31u)) & (0xffffffffu << ((8u * low) & 31u)), high > low);
}
// The word that starts `bytes` bytes into `low`, for 0 to 4 bytes.
fn straddle(low: u32, high: u32, bytes: u32) -> u32 {
    return ((low >> (4u * bytes)) >> (4u * bytes)) | ((high << (16u - 4u * bytes)) << (16u - 4u * bytes));
}
"""


class WgslPrinter(ScalarPrinter):
    def __init__(
        self, arguments: Mapping[object, str] | None = None, numbers: Sequence[str] = (), updated: Container[str] = ()
    ) -> None:
        super().__init__(arguments)
        self._numbers, self._updated = numbers, updated
        self.routines: dict[Routine, None] = {}

    def routine_functions(self) -> list[str]:
        functions = []
        for routine in self.routines:
            printer = WgslPrinter({argument.attribute: argument.attribute for argument in routine.arguments})
            (result,) = printer.emit([routine.result])
            parameters = ", ".join(f"{argument.attribute}: u32" for argument in routine.arguments)
            header = f"fn {routine.name}({parameters}) -> {_TYPE_NAMES[routine.result.type]} {{"
            functions.append("\n".join([header, *printer.lines, f"    return {result};", "}"]))
        return functions

    def declaration(self, type: Type, name: str, mutable: bool) -> str:
        return f"{'var' if mutable else 'let'} {name}"

    def literal(self, type: Type, pattern: int) -> str:
        if type == BOOL:
            return "true" if pattern else "false"
        if type == S32:
            return f"i32({pattern if pattern < 2**31 else pattern - 2**32})"
        return f"{pattern if pattern < 256 else hex(pattern)}u"

    def infix(self, value: Value, operands: Sequence[str]) -> str:
        if value.type == S32 and value.operation.startswith("shift"):
            operands = [operands[0], f"u32({operands[1]})"]
        return super().infix(value, operands)

    def expression(self, value: Value, operands: Sequence[str]) -> str:
        match value.operation:
            case "select":
                return "select({2}, {1}, {0})".format(*operands)
            case "item":
                return "item"
            case "number":
                name, word = value.attribute
                return f"numbers[{2 * self._numbers.index(name) + word}]"
            case "bitcast":
                return f"bitcast<{_TYPE_NAMES[value.type]}>({operands[0]})"
            case "call":
                self.routines[value.attribute] = None
                return f"{value.attribute.name}({', '.join(operands)})"
            case operation if operation in _FUNCTIONS:
                return f"{_FUNCTIONS[operation]}({', '.join(operands)})"
        self.refuse(value)

    def access(self, value: Value, operands: Sequence[str]) -> None:
        """Results start zeroed, so a word that two items share is written with an atomic or."""
        (offset, size, *words), access = operands, value.attribute
        count = ceiling_divide(access.size, 4)
        base = self.define(U32, f"{offset} / 4u")
        places = [f"the_{access.buffer}[{base} + {word}u]" for word in range(count + 1)]
        if value.operation == "load" and access.buffer in self._updated:
            places = [f"atomicLoad(&{place})" for place in places]
        if value.operation == "store_maximum":
            self.line(f"if ({size} != 0u) {{ atomicMax(&{places[0]}, {words[0]}); }}")
        elif access.alignment >= 4 and value.operation == "load":
            self.results[value] = [self.define(U32, f"select(0u, {place}, {size} != 0u)") for place in places[:count]]
        elif access.alignment >= 4:
            stores = " ".join(f"atomicStore(&{place}, {word});" for place, word in zip(places, words, strict=False))
            self.line(f"if ({size} != 0u) {{ {stores} }}")
        else:
            size = self.define(U32, f"select(0u, {access.size}u, {size} != 0u)") if access.alignment else size
            self._unaligned(value, places, self.define(U32, f"{offset} % 4u"), size, words)

    def _unaligned(self, value: Value, places: Sequence[str], first: str, size: str, words: Sequence[str]) -> None:
        # WebGPU confines a read past the end of a buffer, and the mask drops whatever it returns.
        if value.operation == "load":
            loaded = [self.define(U32, place) for place in places]
            self.results[value] = [
                self.define(
                    U32, f"straddle({loaded[word]}, {loaded[word + 1]}, {first}) & mask_of({4 * word}u, 0u, {size})"
                )
                for word in range(len(places) - 1)
            ]
            return
        for word, (place, low, high) in enumerate(zip(places, ["0u", *words], [*words, "0u"], strict=True)):
            mask = f"mask_of({4 * word}u, {first}, {first} + {size})"
            if value.attribute.buffer in self._updated:
                # Such a buffer does not start zeroed.
                self.line(f"atomicAnd(&{place}, ~{mask});")
            bits = self.define(U32, f"straddle({low}, {high}, 4u - {first}) & {mask}")
            self.line(f"if ({bits} != 0u) {{ atomicOr(&{place}, {bits}); }}")


def used_buffers(kernel: Kernel) -> dict[str, str]:
    """How a kernel uses each buffer, in the order of the bindings: through one operation, or else "update"."""
    accesses = [value for value in in_order(kernel.effects) if is_access(value)]
    uses = {access.attribute.buffer: access.operation for access in accesses}
    return uses | dict.fromkeys(updated_buffers(accesses), "update")


def kernel_source(kernel: Kernel) -> str:
    """Binding 0 holds the numbers, 64 bits each, of which the first is how many items to run."""
    uses = used_buffers(kernel)
    printer = WgslPrinter(numbers=kernel.numbers, updated=[name for name, use in uses.items() if use == "update"])
    printer.emit(kernel.effects)
    bindings = [
        f"@group(0) @binding({binding}) var<storage, {'read' if use == 'load' else 'read_write'}> the_{name}: "
        f"array<{'u32' if use == 'load' else 'atomic<u32>'}>;"
        for binding, (name, use) in enumerate(uses.items(), 1)
    ]
    return "\n".join(
        [
            "@group(0) @binding(0) var<storage, read> numbers: array<u32>;",
            *bindings,
            _HELPERS,
            *printer.routine_functions(),
            f"@compute @workgroup_size({WORKGROUP_SIZE})",
            "fn main(@builtin(global_invocation_id) place: vec3<u32>) {",
            f"    let item = place.y * {GRID_WIDTH * WORKGROUP_SIZE}u + place.x;",
            "    if (item >= numbers[0]) { return; }",
            *printer.lines,
            "}\n",
        ]
    )
