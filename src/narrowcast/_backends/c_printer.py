"""Word graphs as C++, for CUDA, HIP and the host alike.

The text relies on the types u32, s32, u64 and s64, and on the functions as_f32, as_f64, as_bits and those of
`_FUNCTIONS`. Kernels also rely on cuda/prelude.cuh.
"""

import string
from collections.abc import Mapping, Sequence

from narrowcast._backends.scalar_printer import ScalarPrinter
from narrowcast._ir.memory import ITEMS
from narrowcast._ir.types import BOOL, F32, F64, Type
from narrowcast._ir.values import Value
from narrowcast._lowering.target import Instruction
from narrowcast._spec.numbers import ceiling_divide

_FUNCTIONS = ("minimum", "maximum", "multiply_add", "leading_zeros", "permute_bytes", "square_root", "rough_reciprocal")
"""The operations that are a function of the same name."""


def type_name(type: Type) -> str:
    return {F32: "float", F64: "double"}.get(type, str(type))


class CPrinter(ScalarPrinter):
    def __init__(self, arguments: Mapping[object, str] | None = None) -> None:
        super().__init__(arguments)
        self.instructions: dict[Instruction, int] = {}
        """The native instructions that have been used, each with its number of words."""

    def instruction_functions(self, qualifiers: str) -> list[str]:
        functions = []
        for instruction, count in self.instructions.items():
            parameters = ", ".join(f"u32 {name}" for name in string.ascii_lowercase[:count])
            body = "".join(f"    {line}\n" for line in instruction.body.splitlines())
            functions.append(f"{qualifiers} u32 {instruction.name}({parameters}) {{\n{body}}}")
        return functions

    def declaration(self, type: Type, name: str, mutable: bool) -> str:
        return f"{'' if mutable else 'const '}{type_name(type)} {name}"

    def literal(self, type: Type, pattern: int) -> str:
        if type == BOOL:
            return "true" if pattern else "false"
        digits = str(pattern) if pattern < 256 else hex(pattern)
        number = digits + ("ull" if type.bits == 64 else "u")
        if type.is_float:
            return f"as_{type}({number})"
        return f"{type}({number})" if type.is_signed else number

    def infix(self, value: Value, operands: Sequence[str]) -> str:
        if value.type.is_signed and value.operation in ("add", "subtract", "multiply", "shift_left"):
            # Signed overflow is undefined in C++, and ours wraps.
            unsigned = [f"u{value.type.bits}({operand})" for operand in operands]
            return f"{value.type}({super().infix(value, unsigned)})"
        return super().infix(value, operands)

    def expression(self, value: Value, operands: Sequence[str]) -> str:
        match value.operation:
            case "select":
                return "{} ? {} : {}".format(*operands)
            case "item" | "thread_index":
                return f"{value.type}({value.operation})"
            case "number":
                return "arguments.{}[{}]".format(*value.attribute)
            case "bitcast" if value.type.is_float:
                function = f"as_{value.type}"
            case "bitcast" if value.operands[0].type.is_float:
                function = "as_bits"
            case "bitcast" | "convert":
                function = type_name(value.type)
            case "native":
                function = value.attribute.name
                self.instructions[value.attribute] = len(operands)
            case "thread_group_maximum" | "thread_group_sum":
                in_loop = "true" if value.free - {ITEMS} else "false"
                function = f"{value.operation}<{value.attribute}, {self.fresh('')}, {in_loop}>"
            case operation if operation in _FUNCTIONS:
                function = operation
            case _:
                self.refuse(value)
        return f"{function}({', '.join(operands)})"

    def access(self, value: Value, operands: Sequence[str]) -> None:
        (offset, size, *words), access = operands, value.attribute
        place = f"arguments.{access.buffer} + {offset}, {size}"
        shape = f"<{access.size}, {access.alignment}>"
        if value.operation == "store_maximum":
            self.line(f"store_maximum({place}, {words[0]});")
        elif value.operation == "store":
            self.line(f"store{shape}({place}, {{{{{', '.join(words)}}}}});")
        else:
            name = self.fresh("loaded")
            self.line(f"const auto {name} = load{shape}({place});")
            self.results[value] = [f"{name}.word[{word}]" for word in range(ceiling_divide(access.size, 4))]
