"""What a processor can do."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

from narrowcast._codecs.conversion import Conversion
from narrowcast._ir.types import F16, F32
from narrowcast._ir.values import Value
from narrowcast._lowering.peepholes import interleave_in_two_steps
from narrowcast._lowering.target import Target
from narrowcast._spec.formats import FLOAT16, FLOAT32


class ByteShuffle(NamedTuple):
    """An instruction that looks each byte of a register up in a table."""

    register_bytes: int
    index_bits: int
    intrinsic: str


_BYTE_SHUFFLES = {
    "avx512vbmi": ByteShuffle(64, 8, "llvm.x86.avx512.permvar.qi.512"),
    "avx512bw": ByteShuffle(64, 4, "llvm.x86.avx512.pshuf.b.512"),
    "avx2": ByteShuffle(32, 4, "llvm.x86.avx2.pshuf.b"),
    "ssse3": ByteShuffle(16, 4, "llvm.x86.ssse3.pshuf.b.128"),
    "neon": ByteShuffle(16, 6, "llvm.aarch64.neon.tbl"),
}
"""By the feature that brings it, the best first."""
_NO_BYTE_SHUFFLE = ByteShuffle(16, 0, "")


def _half_instructions(codes: Value, conversion: Conversion) -> Value | None:
    # bfloat16's instructions are no use: x86's flush subnormals.
    if conversion.overflow != "nonfinite":
        return None
    if conversion[:2] == (FLOAT16, FLOAT32):
        return codes.bitcast(F16).convert(F32).raw
    if conversion[:3] == (FLOAT32, FLOAT16, "nearest"):
        return codes.bitcast(F32).convert(F16).raw
    return None


@dataclass(frozen=True)
class Processor:
    triple: str
    name: str
    features: frozenset[str]
    feature_text: str = ""
    """Passed to LLVM. For a named processor it only takes away what the host lacks."""
    native: bool = True

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_zen(self) -> bool:
        return self.name.startswith("znver")

    @property
    def is_windows(self) -> bool:
        return "-windows" in self.triple

    @property
    def byte_shuffle(self) -> ByteShuffle:
        available = (shuffle for feature, shuffle in _BYTE_SHUFFLES.items() if feature in self.features)
        return next(available, _NO_BYTE_SHUFFLE)

    @property
    def bytes_ahead(self) -> int:
        """How far to prefetch. One Zen 5 core needs a longer lead than the others to keep its reads in flight."""
        return 8192 if self.name == "znver5" else 2048

    @functools.cached_property
    def target(self) -> Target:
        lacks_only_vbmi = self.byte_shuffle == _BYTE_SHUFFLES["avx512bw"]
        return Target(
            self.name,
            casts=(_half_instructions,) if self.native and self.features & {"f16c", "neon"} else (),
            # LLVM knows the pattern of its definition too, but often reassociates that away first.
            operations=frozenset({"saturating_subtract"}),
            peepholes=(interleave_in_two_steps,) if lacks_only_vbmi else (),
            multiply_add=bool(self.features & {"fma", "neon"}),
            # Intel's processors call microcode for each one. AMD's do not.
            slow_subnormals="fma" in self.features and not self.is_zen,
            shifts_short_lanes=bool(self.features & {"avx512bw", "neon"}),
            word_tables="avx512bw" in self.features and self.native,
            table_bits=self.byte_shuffle.index_bits if self.native else 0,
        )
