"""Only reading, on a GPU."""

import triton
import triton.language as tl


@triton.jit
def _sum_words(words, sums, WORDS: tl.constexpr):
    program = tl.program_id(0)
    tl.store(sums + program, tl.sum(tl.load(words + program * WORDS + tl.arange(0, WORDS))))


def sum_words(words, sums, words_at_once):
    _sum_words[(len(sums),)](words, sums, words_at_once)
    return sums
