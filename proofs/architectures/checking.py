"""Converting one tiny model, and holding what transformers makes of it against what the report said."""

import tempfile
from pathlib import Path

import torch

import narrowcast as nc
from proofs.architectures import CASES, running
from proofs.architectures.exceptions import RESULT_TOLERANCES
from proofs.architectures.outcomes import FALSE_ALARM, MATCHES, REFUSED, SILENT_FAILURE, WARNED

# The coarsest scheme, int4_group, is about 0.11 from normal weights. A misplaced matrix is about 1.4 from them.
_MOST_RELATIVE_ERROR = 0.2


def promise(report):
    """Whether the report says that transformers loads the output (None: not known), why, and by which line."""
    verdict = report["runtimes"]["transformers"]
    return verdict["loads"], verdict["reason"], report["load_lines"].get("transformers")


class Checker:
    def __init__(self, tiny):
        self.tiny = tiny
        self.facts = tiny.facts()
        self.inputs = tiny.inputs()
        self.source_weights = running.load(self.line(tiny.checkpoint)).state_dict()

    def line(self, folder, *, dequantize=False):
        return running.load_line(self.facts["class"], folder, dequantize=dequantize)

    def check(self, scheme):
        """The outcome for one scheme, with its reason unless it is a match."""
        with tempfile.TemporaryDirectory() as scratch:
            try:
                outcome, reason = self._outcome(scheme, Path(scratch))
            except Exception as error:
                outcome, reason = SILENT_FAILURE, running.describe(error)
        if reason is None:
            return {"outcome": outcome}
        return {"outcome": outcome, "reason": running.without_paths(reason)}

    def _outcome(self, scheme, scratch):
        output = scratch / "output"
        try:
            report = nc.convert(self.tiny.checkpoint, output, **CASES[scheme])
        except nc.CheckpointError as error:
            return REFUSED, str(error)
        loads, reason, line = promise(report)
        reference = self.reference(output, scratch / "decoded")
        if loads is not False:
            fault = self.fault(line, reference)
            return (SILENT_FAILURE if fault else MATCHES), fault
        if all(self.fault(self.line(output, dequantize=dequantize), reference) for dequantize in (False, True)):
            return WARNED, reason
        return FALSE_ALARM, reason

    def reference(self, output, decoded):
        """The weights and results of a converted checkpoint, once narrowcast has decoded it to bfloat16."""
        try:
            nc.convert(output, decoded, to="bf16")
            weights, results = self._run(self.line(decoded))
        except Exception as error:
            raise running.Mismatch(f"decoded to bf16: {running.describe(error)}") from error
        # Without this, a fault that both the output and its decoded copy have would pass.
        if far := _difference("weights", weights, self.source_weights, _MOST_RELATIVE_ERROR):
            raise running.Mismatch(f"decoded to bf16, it is far from the source, with {far}")
        return weights, results

    def fault(self, line, reference):
        """How the model that this line loads differs from the reference, or None if it does not."""
        try:
            weights, results = self._run(line)
        except Exception as error:
            return running.describe(error)
        expected_weights, expected_results = reference
        tolerance = RESULT_TOLERANCES.get(self.facts["class"], 0)
        wrong_weights = _difference("weights", weights, expected_weights, tolerance=0)
        return wrong_weights or _difference("results", results, expected_results, tolerance)

    def _run(self, line):
        model = running.load(line)
        results = {}
        # compressed-tensors decodes in the first call of the whole model. `generate` may call an encoder before
        # that, so a forward pass must not go first and hide the fault.
        if kind := self.facts["generates_from"]:
            results["generate"] = running.generate(model, self.inputs[kind])
        for kind, inputs in self.inputs.items():
            results[f"forward on {kind}"] = running.forward(model, inputs)
        return running.weights(model), results


def _difference(kind, actual, expected, tolerance):
    differing = [name for name in expected if not _agree(actual.get(name), expected[name], tolerance)]
    if not differing:
        return None
    first = min(differing)
    return f"different {kind}: {running.first_few(differing)} ({_gap(actual.get(first), expected[first])})"


def _agree(actual, expected, tolerance):
    if actual is None or actual.shape != expected.shape:
        return False
    if torch.equal(actual.to(expected.dtype), expected):
        return True
    return expected.is_floating_point() and _relative_error(actual, expected) < tolerance


def _relative_error(actual, expected):
    return float(torch.linalg.vector_norm(actual.float() - expected.float()) / expected.float().norm())


def _gap(actual, expected):
    if actual is None:
        return "the first is absent"
    if actual.shape != expected.shape:
        return f"the first has shape {tuple(actual.shape)}, not {tuple(expected.shape)}"
    return f"the first is {actual.dtype}, with a relative error of {_relative_error(actual, expected):.2g}"
