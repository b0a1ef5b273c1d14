"""What a conversion asks of calibration, and what calibration answers. Running the model is for `_quality`."""

import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from narrowcast._checkpoint.disk.user_input import PathLike, checked_path
from narrowcast._checkpoint.tensors.storage import Storage
from narrowcast._spec.numbers import checked_integer
from narrowcast._spec.schemes import Scheme

MOST_TOKENS = 2**24


@dataclass(frozen=True)
class Calibration:
    text: Path | None = None
    tokens: int | None = None
    bits: float | None = None

    def options(self) -> dict[str, Any]:
        """Those that were given, with no local path."""
        given = {"text": self.text and self.text.name, "tokens": self.tokens, "bits": self.bits}
        return {name: value for name, value in given.items() if value}


@dataclass(frozen=True)
class Findings:
    """Each mapping is by the names of the source's tensors."""

    raised: Mapping[str, Scheme] = field(default_factory=dict)
    """The wider schemes of `--bits`."""
    codes: Mapping[str, Storage] = field(default_factory=dict)
    """Where the chosen scales and codes lie. A tensor that is absent gets the ordinary ones."""
    largest_inputs: Mapping[str, list[float]] = field(default_factory=dict)
    """The largest magnitude among the inputs of each of a tensor's matrices."""
    fallbacks: Mapping[str, str] = field(default_factory=dict)
    """What was amiss with a tensor's statistics, and what was done instead."""
    summary: Mapping[str, Any] = field(default_factory=dict)
    """For the report."""


def checked_tokens(tokens: Any) -> int | None:
    return None if tokens is None else checked_integer("tokens", tokens, 1, MOST_TOKENS)


def parse_calibration(calibrate: Any, text: PathLike | None, tokens: Any, bits: Any) -> Calibration | None:
    if not isinstance(calibrate, bool):
        raise TypeError(f"calibrate must be True or False, not {calibrate!r}")
    if bits is not None and (isinstance(bits, bool) or not isinstance(bits, numbers.Real)):
        raise TypeError(f"bits must be a number, not {bits!r}")
    if bits is not None and not 0 < float(bits) < math.inf:
        raise ValueError(f"bits must be positive and finite, not {bits}")
    if calibrate or bits is not None:
        path = None if text is None else checked_path("text", text)
        return Calibration(path, checked_tokens(tokens), None if bits is None else float(bits))
    if text is not None or tokens is not None:
        raise ValueError("--text and --tokens are for calibration: add --calibrate")
    return None
