"""How far one array is from another."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from narrowcast._api.blocks import dequantize
from narrowcast._api.elements import cast
from narrowcast._api.quantized import Quantized
from narrowcast._api.statistics import squared_norms
from narrowcast._checkpoint.containers.reading import Array
from narrowcast._spec.formats import FLOAT32, FLOAT64

_LEAST_MEAN_SQUARE = 2.0**-60


class Difference(NamedTuple):
    """Sums of squares over the values that are finite on both sides, and how many are so on only one."""

    error: float = 0.0
    signal: float = 0.0
    nonfinite: int = 0

    @property
    def relative_error(self) -> float | None:
        """None where there is an error but nothing to relate it to."""
        if not self.signal:
            return None if self.error else 0.0
        ratio = self.error / self.signal
        return math.sqrt(ratio) if math.isfinite(ratio) else None


def total_difference(differences: list[Difference]) -> Difference:
    """The sum. Its terms are sorted, so the order in which threads finished does not change the rounding."""
    errors, signals, counts = zip(Difference(), *differences, strict=True)
    return Difference(sum(sorted(errors)), sum(sorted(signals)), sum(counts))


def overall_error(differences: dict[str, Difference]) -> float | None:
    """Across the tensors that differ: those left as they were would only dilute it."""
    return total_difference(
        [change for change in differences.values() if change.error or change.nonfinite]
    ).relative_error


def quick_difference(before: Array, after: Array | Quantized, check: Callable[[], object] | None = None) -> Difference:
    """To about six digits, in one pass, and in float32 where its range allows. An error under 2^-30 may read as 0.

    `check` is called where the quick way fails, as it does for any NaN or infinity.
    """
    if before.itemsize <= 4:
        error, signal = squared_norms(before, after, FLOAT32)
        if math.isfinite(error + signal) and signal >= before.size * _LEAST_MEAN_SQUARE:
            return Difference(error, signal)
    if check:
        check()
    return difference(before, dequantize(after) if isinstance(after, Quantized) else after)


def difference(before: Array, after: Array) -> Difference:
    error, signal = squared_norms(before, after, FLOAT64)
    if math.isfinite(error + signal):
        return Difference(error, signal)
    before, after = cast(before, FLOAT64), cast(after, FLOAT64)
    finite = np.isfinite(before) & np.isfinite(after)
    alike = (before == after) | (np.isnan(before) & np.isnan(after))
    with np.errstate(over="ignore"):
        error, signal = np.square(after[finite] - before[finite]).sum(), np.square(before[finite]).sum()
    return Difference(float(error), float(signal), int(np.count_nonzero(~finite & ~alike)))
