"""The machines that each header has code for, newest first."""

from typing import NamedTuple

from narrowcast._backends.cuda.target import cuda_target
from narrowcast._backends.hip.target import hip_target
from narrowcast._lowering.target import Target


class GpuArchitecture(NamedTuple):
    macro: str
    level: int
    """The least value of the macro, which templates/prelude.h defines, at which the target's instructions exist."""
    target: Target

    @property
    def condition(self) -> str:
        return f"{self.macro} >= {self.level}" if self.level > 1 else self.macro


PORTABLE = GpuArchitecture("", 0, Target("portable", floats=False, words=True))
"""Integers alone, so that no compiler flag, rounding mode or flushing of subnormals can change a result."""

ARCHITECTURES = {
    "cuda": (
        GpuArchitecture("NARROWCAST_SM", 100, cuda_target("sm_100a")),
        GpuArchitecture("NARROWCAST_SM", 90, cuda_target("sm_90")),
        GpuArchitecture("NARROWCAST_SM", 89, cuda_target("sm_89")),
        GpuArchitecture("NARROWCAST_SM", 80, cuda_target("sm_80")),
        GpuArchitecture("NARROWCAST_SM", 1, cuda_target("sm_75")),
        PORTABLE,
    ),
    "hip": (
        GpuArchitecture("NARROWCAST_GFX", 1200, hip_target("gfx1200")),
        GpuArchitecture("NARROWCAST_GFX", 950, hip_target("gfx950")),
        GpuArchitecture("NARROWCAST_GFX", 942, hip_target("gfx942")),
        GpuArchitecture("NARROWCAST_GFX", 1, hip_target("gfx90a")),
        PORTABLE,
    ),
    "cpp": (PORTABLE,),
}
