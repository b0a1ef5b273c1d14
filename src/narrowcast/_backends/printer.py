"""What all printers share: which nodes are printed where."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn

from narrowcast._ir.control import is_effect, regions
from narrowcast._ir.graph import in_order
from narrowcast._ir.values import Value
from narrowcast._ir.verifier import InvalidKernelError


def invariants(body: Sequence[Value], outer: frozenset[Hashable]) -> list[Value]:
    """The largest parts of a loop's body that read only the variables of the `outer` loops."""

    def is_invariant(value: Value) -> bool:
        return value.free <= outer and not is_effect(value)

    return [
        value
        for value in in_order(body, (), lambda value: () if is_invariant(value) else value.operands)
        if is_invariant(value)
    ]


class Printer(ABC):
    """Prints each node once per scope, where it is first needed, and outside the loops that it does not depend on."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.texts: dict[Value, str] = {}
        self.results: dict[Value, Sequence[str]] = {}
        self._variables: dict[tuple[int, ...], str] = {}
        self._count = 0

    def fresh(self, prefix: str = "v") -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    @contextmanager
    def scope(self) -> Iterator[None]:
        """What is printed inside is not visible after it."""
        outer = dict(self.texts)
        yield
        self.texts = outer

    def _needed_first(self, value: Value) -> Sequence[Value]:
        """The operands that a node always needs, and what is worth moving out of its regions."""
        always, inner = regions(value)
        if value.operation == "loop":
            return [*always, *invariants(inner[0], value.free)]
        if value.operation == "branch":
            in_rare_side = set(in_order(inner[0], self.texts))
            # Not what the usual side itself needs only rarely, behind another branch.
            usual = in_order(inner[1], self.texts, lambda each: regions(each)[0])
            return [*always, *(each for each in usual if each in in_rare_side and each.free <= value.free)]
        return always

    def emit(self, roots: Sequence[Value]) -> list[str]:
        """Print what the roots need, and return an expression for each."""
        for value in in_order(roots, self.texts, self._needed_first):
            if value.operation == "result":
                self.texts[value] = self.results[value.operands[0]][value.attribute]
            elif value.operation in ("counter", "carried"):
                self.texts[value] = self._variables[value.attribute]
            elif value.operation == "after":
                self.texts[value] = self.texts[value.operands[0]]
            elif value.operation == "together":
                self.texts[value] = ""
            elif value not in self.texts:
                self.texts[value] = self.print(value)
        return [self.texts[root] for root in roots]

    def emit_loads(self, roots: Sequence[Value]) -> None:
        """Start every load that is sure to be needed, so that a GPU has them in flight together."""
        self.emit([value for value in in_order(roots, self.texts, self._needed_first) if value.operation == "load"])

    def bind(self, loop: Value, counter: str, carried: Sequence[str]) -> None:
        """Name a loop's variables."""
        name = loop.attribute.name
        self._variables[(name,)] = counter
        for position, text in enumerate(carried):
            self._variables[name, position] = text

    def refuse(self, value: Value) -> NoReturn:
        raise InvalidKernelError(f"{type(self).__name__} has no way to print the operation {value.operation!r}")

    @abstractmethod
    def print(self, value: Value) -> str:
        """Print one node, and return an expression for it. A node with several values fills `results`."""
