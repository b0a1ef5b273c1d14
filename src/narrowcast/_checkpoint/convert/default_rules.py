"""The rule that chooses a scheme's scales, unless `--rule` names another."""

from narrowcast._checkpoint.tensors.scheme_names import family_of
from narrowcast._spec.schemes import Scheme, rules_for

_LOWER_KL = {"mxfp4": "even", "int4_group": "amax", "iq4_xs": "fit"}
"""Where a rule leaves more weight error than `best`, and yet a better model. docs/block-scaling.md has the figures."""


def default_rule(scheme: Scheme) -> str:
    rule = _LOWER_KL.get(family_of(scheme), "best")
    return rule if rule in rules_for(scheme) else "best"
