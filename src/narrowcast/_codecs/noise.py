"""The random bits of stochastic rounding. Stored results depend on them, so they never change."""

from narrowcast._ir.control import rarely
from narrowcast._ir.types import U32
from narrowcast._ir.values import Value, patterns


def _mix(word: Value) -> Value:
    return _finish_mix(word ^ word >> 16)


def _finish_mix(word: Value) -> Value:
    word *= 0x21F0AAAD
    word = (word ^ word >> 15) * 0x735A2D97
    return word ^ word >> 15


def noise(seed: Value, first_index: Value, lanes: int) -> Value:
    """16 bits for each of `lanes` consecutive elements. The seed and the index have 64 bits."""
    first_key = _mix(seed.convert(U32) ^ 0x9E3779B9)
    second_key = _mix((seed >> 32).convert(U32) ^ first_key)
    start = first_index.convert(U32)
    low = start + patterns(range(lanes), U32)
    high = (first_index >> 32).convert(U32) + second_key
    general = _mix(_mix(low ^ first_key) + (high + (low < start).convert(U32)))
    # Nearly always the lanes' indices differ only in their low 16 bits, so the rest is worked on once for all.
    usual = _mix(_finish_mix(low ^ (first_key ^ (start ^ first_key) >> 16)) + high)
    return rarely((start & 0xFFFF) > 0x10000 - lanes, general, usual) >> 16
