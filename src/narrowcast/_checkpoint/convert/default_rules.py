"""The rule that chooses a scheme's scales, unless `--rule` names another."""

from narrowcast._spec.schemes import SCHEMES, Scheme

_LOWER_KL = {SCHEMES["mxfp4"]: "even", SCHEMES["q2_k"]: "fit", SCHEMES["iq4_xs"]: "fit"}
"""Where a rule leaves more weight error than `best`, and yet a better model. `benchmarks.quality.rules` measures that."""


def default_rule(scheme: Scheme) -> str:
    return _LOWER_KL.get(scheme, "best")
