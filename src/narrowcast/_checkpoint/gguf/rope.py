"""The arithmetic of rotary scaling, where GGUF holds the outcome of a setting and not the setting."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Every published Llama 3 has these. Only its factor varies.
_LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 8192}


def yarn_attention_factor(factor: float, mscale: float = 1.0) -> float:
    """What YaRN multiplies the queries and the keys by, unless a model says otherwise."""
    return 1 + 0.1 * mscale * math.log(max(factor, 1))


def llama3_divisors(scaling: Mapping[str, Any], theta: float, head: int) -> NDArray[np.float64]:
    """Llama 3's scaling, as llama.cpp takes it: what each rotary frequency is divided by."""
    low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
    turns = _turns(scaling["original_max_position_embeddings"], theta, head)
    unscaled_share = np.interp(turns, (low, high), (0, 1))
    return np.asarray(1 / (unscaled_share + (1 - unscaled_share) / scaling["factor"]))


def likely_llama3_scalings(divisors: NDArray[np.float32], theta: float) -> list[dict[str, Any]]:
    """Settings that may give these divisors: the usual ones, and then those that fit their ramp."""
    factor = float(divisors.max())
    usual = {**_LLAMA3, "factor": factor}
    (ramp,) = np.nonzero((divisors > 1) & (divisors < factor))
    if len(ramp) < 2 or divisors[ramp[0]] == divisors[ramp[-1]]:
        return [usual]
    # Along the ramp, the unscaled share is linear in the turns. So its two ends settle where it is 0 and 1.
    ends = ramp[[0, -1]]
    shares = (factor / divisors[ends].astype(np.float64) - 1) / (factor - 1)
    turns = _turns(usual["original_max_position_embeddings"], theta, 2 * len(divisors))[ends]
    width = float((turns[0] - turns[1]) / (shares[0] - shares[1]))
    low = float(turns[1] - shares[1] * width)
    return [usual, {**usual, "low_freq_factor": low, "high_freq_factor": low + width}]


def _turns(context: Any, theta: float, head: int) -> NDArray[np.float64]:
    """How often each rotary pair goes round within a context."""
    return np.asarray(context / (2 * math.pi * theta ** (np.arange(0, head, 2) / head)))
