"""The targets for quality. Each is a ratio of two figures in one file of results, with the most that it may be."""

from typing import NamedTuple

TEXTS = ("prose", "code")
BITS = "nvfp4, 5 bits"
OTHER_RAISES = ("nvfp4, raised by weight error", "nvfp4, raised at random")
OUR_GGUF, THEIR_GGUF = "q4_0, calibrated", "q4_0, llama-quantize"
_SHARES_OF_DEFAULT = {"nvfp4": 0.42, "mxfp4": 0.5, "int4": 0.5}


class Target(NamedTuple):
    name: str
    ratio: float
    most: float

    @property
    def is_met(self):
        return self.ratio <= self.most


def _on_each_text(rows, row, other, most):
    for text in TEXTS:
        if all(text in rows.get(each, {}) for each in (row, other)):
            yield Target(f"{row} / {other}, {text}", rows[row][text]["kl"] / rows[other][text]["kl"], most)


def of_calibration(rows):
    """Those that the rows have the figures for."""
    for scheme, share in _SHARES_OF_DEFAULT.items():
        yield from _on_each_text(rows, f"{scheme}, calibrated", f"{scheme}, default rule", share)
        ours, theirs = rows.get(f"{scheme}, calibrated", {}), rows.get(f"{scheme}, llm-compressor", {})
        if all(text in row for row in (ours, theirs) for text in TEXTS):
            means = [sum(row[text]["kl"] for text in TEXTS) for row in (ours, theirs)]
            yield Target(f"{scheme}, mean KL / llm-compressor's", means[0] / means[1], 1)
        for key, most in (("seconds", 1), ("rounding seconds", 1 / 5)):
            if key in ours and key in theirs:
                yield Target(f"{scheme}, {key} / llm-compressor's", ours[key] / theirs[key], most)
    yield from _on_each_text(rows, BITS, "nvfp4, calibrated", 0.8)
    for other in OTHER_RAISES:
        yield from _on_each_text(rows, BITS, other, 1)


def of_gguf(rows):
    yield from _on_each_text(rows, OUR_GGUF, THEIR_GGUF, 1)
    if OUR_GGUF in rows and THEIR_GGUF in rows:
        yield Target("bytes / llama-quantize's", rows[OUR_GGUF]["bytes"] / rows[THEIR_GGUF]["bytes"], 1)


def report(targets):
    """Print them, and return whether any was missed."""
    targets = list(targets)
    for target in targets:
        print(f"{target.name}: {target.ratio:.3f}, at most {target.most:g}" + "  MISSED" * (not target.is_met))
    return not all(target.is_met for target in targets)
