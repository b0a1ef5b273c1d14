"""Converting one tiny model, and holding `from_pretrained` against transformers' run of the decoded checkpoint."""

import copy
import tempfile
import warnings
from pathlib import Path

import torch
import transformers

import narrowcast as nc
from narrowcast.torch import from_pretrained
from proofs.architectures import running
from proofs.architectures.outcomes import MATCHES, REFUSED, SILENT_FAILURE

CASES = {
    "nvfp4": {"to": "nvfp4"},
    "every matrix": {"to": "fp8_block", "layout": "narrowcast", "overrides": {"*": "mxfp4", "*proj*": "nvfp4"}},
}
"""The options of each conversion."""
PARTLY_WIDE = "matches, partly wide"

# Both models run in float32, so only the order of their sums differs. A misplaced matrix makes an error near 1.
_MOST_RELATIVE_ERROR = 1e-3


def check(tiny):
    return {case: _check_case(tiny, options) for case, options in CASES.items()}


def _check_case(tiny, options):
    with tempfile.TemporaryDirectory() as scratch:
        output, decoded = Path(scratch, "output"), Path(scratch, "decoded")
        try:
            nc.convert(tiny.checkpoint, output, **options)
        except nc.CheckpointError as error:
            return {"outcome": REFUSED, "reason": running.without_paths(str(error))}
        try:
            nc.convert(output, decoded, to="f32")
            return {"outcome": _compare(tiny, output, decoded)}
        except Exception as error:
            return {"outcome": SILENT_FAILURE, "reason": running.describe(error)}


def _compare(tiny, output, decoded):
    facts = tiny.facts()
    reference = getattr(transformers, facts["class"]).from_pretrained(decoded, dtype=torch.float32)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = from_pretrained(output, dtype=torch.float32)
    for kind, inputs in tiny.inputs().items():
        inputs = _cast(inputs, torch.float32)
        actual = running.forward(model, inputs)
        error = _relative_error(actual, running.forward(reference, inputs))
        if error >= _MOST_RELATIVE_ERROR:
            # The reference may be the one that is off, as Dory's is. Not every model runs in float64.
            precise = running.forward(copy.deepcopy(reference).double(), _cast(inputs, torch.float64))
            error = _relative_error(actual, precise)
        if not error < _MOST_RELATIVE_ERROR:
            raise running.Mismatch(f"the results on {kind} have a relative error of {error:.2g}")
        if kind == facts["generates_from"]:
            torch.testing.assert_close(running.generate(model, inputs), running.generate(reference, inputs))
    return PARTLY_WIDE if any("held wide" in str(warning.message) for warning in caught) else MATCHES


def _cast(inputs, dtype):
    def cast(tensor):
        return tensor.to(dtype) if tensor.is_floating_point() else tensor

    return torch.utils._pytree.tree_map_only(torch.Tensor, cast, dict(inputs))


def _relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())
