"""What a processor can do."""

import functools
from dataclasses import dataclass

from narrowcast._codecs.conversion import Conversion
from narrowcast._ir.types import F16, F32
from narrowcast._ir.values import Value
from narrowcast._kernels.planning import Machine
from narrowcast._lowering.target import Target
from narrowcast._spec.formats import FLOAT16, FLOAT32

_BYTE_SHUFFLES = (
    # feature, bytes per register, widest index, intrinsic
    ("avx512vbmi", 64, 8, "llvm.x86.avx512.permvar.qi.512"),
    ("avx512bw", 64, 4, "llvm.x86.avx512.pshuf.b.512"),
    ("avx2", 32, 4, "llvm.x86.avx2.pshuf.b"),
    ("ssse3", 16, 4, "llvm.x86.ssse3.pshuf.b.128"),
    ("neon", 16, 6, "llvm.aarch64.neon.tbl"),
)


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
    def byte_shuffle(self) -> tuple[int, int, str]:
        return next((row[1:] for row in _BYTE_SHUFFLES if row[0] in self.features), (16, 0, ""))

    @property
    def bytes_ahead(self) -> int:
        """How far to prefetch. One Zen 5 core needs a longer lead than the others to keep its reads in flight."""
        return 8192 if self.name == "znver5" else 2048

    @functools.cached_property
    def machine(self) -> Machine:
        vector_bytes, table_bits, _ = self.byte_shuffle
        target = Target(
            self.name,
            casts=(_half_instructions,) if self.native and self.features & {"f16c", "neon"} else (),
            multiply_add=bool(self.features & {"fma", "neon"}),
            table_bits=table_bits if self.native else 0,
        )
        return Machine(target, vector_bytes)
