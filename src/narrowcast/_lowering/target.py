"""What lowering needs to know of a machine."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from narrowcast._codecs.conversion import Conversion
from narrowcast._ir.types import Type
from narrowcast._ir.values import Value, node


class Instruction(NamedTuple):
    """A native operation on `lanes` lanes at a time.

    It is printed as a function. Its parameters a, b, c, ... are the 32-bit words that hold those lanes of each operand
    in turn, lowest lane first. `body` returns one word with the result's lanes in its low bits.
    """

    name: str
    lanes: int
    body: str

    def __call__(self, type: Type, *operands: Value) -> Value:
        return node("native", type, operands[0].lanes, operands, self)


NativeCast = Callable[[Value, Conversion], Value | None]
"""Returns the converted codes, bit for bit as the portable codec would, or None if it does not apply."""


@dataclass(frozen=True, eq=False)
class Target:
    name: str
    casts: tuple[NativeCast, ...] = ()
    pairs: Mapping[tuple[str, Type], Instruction] = field(default_factory=dict)
    """Operations on two 16-bit lanes of a word. Float ones must handle subnormals at full speed."""
    operations: frozenset[str] = frozenset()
    """Of the operations that have a definition, those that the printer takes as they are."""
    peepholes: tuple[Callable[[Value], Value | None], ...] = ()
    """Rewrites of vector code that this machine needs, made last."""
    floats: bool = True
    """Whether float32 and float64 arithmetic follow IEEE 754. If not, integer code stands in for it."""
    multiply_add: bool = False
    """Whether a fused multiply-add is there, and three of them beat a division."""
    slow_subnormals: bool = False
    """Whether to steer products and quotients clear of subnormals. It needs `multiply_add`."""
    long_integers: bool = True
    """Whether there are 64-bit integers."""
    shifts_short_lanes: bool = False
    """Whether each 16-bit lane of a vector can be shifted by its own count in one step."""
    table_bits: int = 0
    """The widest index that `lookup` serves quickly."""
    word_tables: bool = False
    """Whether `lookup_words` exists, for multiples of 16 lanes."""
    words: bool = False
    """Whether the printer takes scalars of 32 and 64 bits, rather than vectors."""
    permutes_bytes: bool = False
    """Whether `permute_bytes` exists: each nibble of the third operand picks a byte of the first two."""
