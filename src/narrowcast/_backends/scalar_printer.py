"""Word graphs as statements with braces and infix operators, which C++ and WGSL both have."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence

from narrowcast._backends.printer import Printer
from narrowcast._ir.control import branch_parts, loop_parts
from narrowcast._ir.memory import is_access
from narrowcast._ir.types import BOOL, U32, Type
from narrowcast._ir.values import Value

_OPERATORS = {
    "add": "+",
    "subtract": "-",
    "multiply": "*",
    "divide": "/",
    "remainder": "%",
    "and": "&",
    "or": "|",
    "xor": "^",
    "shift_left": "<<",
    "shift_right": ">>",
    "less": "<",
    "equal": "==",
}
_LOGICAL_OPERATORS = {"and": "&&", "or": "||", "xor": "!=", "equal": "=="}


class ScalarPrinter(Printer):
    def __init__(self, arguments: Mapping[object, str] | None = None) -> None:
        """`arguments` gives the text for each `argument` node, by its attribute."""
        super().__init__()
        self._arguments = arguments or {}
        self._depth = 1

    @abstractmethod
    def declaration(self, type: Type, name: str, mutable: bool) -> str:
        """The left side of a variable's definition."""

    @abstractmethod
    def literal(self, type: Type, pattern: int) -> str: ...

    @abstractmethod
    def expression(self, value: Value, operands: Sequence[str]) -> str:
        """Any node with a value that is not an infix operation."""

    @abstractmethod
    def access(self, value: Value, operands: Sequence[str]) -> None:
        """Print a load or a store."""

    def line(self, text: str) -> None:
        self.lines.append("    " * self._depth + text)

    def define(self, type: Type, expression: str, mutable: bool = False) -> str:
        name = self.fresh()
        self.line(f"{self.declaration(type, name, mutable)} = {expression};")
        return name

    def print(self, value: Value) -> str:
        operation = value.operation
        if operation == "constant":
            return self.literal(value.type, *value.attribute)
        if operation == "argument":
            return self._arguments[value.attribute]
        if operation in ("loop", "branch", "when"):
            self._control(value)
            return ""
        operands = [self.texts[operand] for operand in value.operands]
        if is_access(value):
            self.access(value, operands)
            return ""
        if operation in _OPERATORS:
            return self.define(value.type, self.infix(value, operands))
        return self.define(value.type, self.expression(value, operands))

    def infix(self, value: Value, operands: Sequence[str]) -> str:
        operators = _LOGICAL_OPERATORS if value.operands[0].type == BOOL else _OPERATORS
        return f"{operands[0]} {operators[value.operation]} {operands[1]}"

    def _braced(self, opening: str, body: Callable[[], object], closing: str = "}") -> None:
        if opening:
            self.line(opening)
        self._depth += 1
        with self.scope():
            body()
        self._depth -= 1
        self.line(closing)

    def _set(self, variables: Sequence[str], values: Sequence[Value]) -> None:
        # A new value may be another variable's old one.
        texts = [self.define(U32, text) if text in variables else text for text in self.emit(values)]
        for variable, text in zip(variables, texts, strict=True):
            self.line(f"{variable} = {text};")

    def _control(self, value: Value) -> None:
        first = self.texts[value.operands[0]]
        if value.operation == "when":
            self._braced(f"if ({first}) {{", lambda: self.emit(value.operands[1:]))
        elif value.operation == "branch":
            _, chosen, otherwise = branch_parts(value)
            variables = self.results[value] = [self.define(U32, "0u", mutable=True) for _ in chosen]
            self._braced(f"if ({first}) {{", lambda: self._set(variables, chosen), "} else {")
            self._braced("", lambda: self._set(variables, otherwise))
        else:
            _, initial, following, effects = loop_parts(value)
            variables = self.results[value] = [self.define(U32, text, mutable=True) for text in self.emit(initial)]
            counter = self.fresh("turn")
            self.bind(value, counter, variables)
            opening = f"for ({self.declaration(U32, counter, True)} = 0u; {counter} < {first}; {counter}++) {{"

            def body() -> None:
                self.emit(effects)
                self._set(variables, following)

            self._braced(opening, body)
