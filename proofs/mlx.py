"""Whether mlx-lm runs what `--for mlx` writes: `python -m proofs.mlx [MODEL_TYPE ...]`.

It builds a tiny random model of each architecture that both transformers and mlx-lm have. mlx-lm's logits from our
file must equal those from the same file decoded. The architectures that pass have "mlx" in architectures.toml.
"""

import json
import pkgutil
import sys
import tempfile
from pathlib import Path

import mlx.core as mx
import mlx_lm.models
import numpy as np
from mlx_lm.utils import MODEL_REMAPPING, load_model

import narrowcast as nc
from proofs.architectures.building import TinyModel, architectures, build
from proofs.architectures.outcomes import FALSE_ALARM, MATCHES, REFUSED, SILENT_FAILURE, WARNED
from proofs.architectures.running import describe

# Both run in float32, so only the order of their sums differs. A misplaced matrix makes an error near 1.
_MOST_RELATIVE_ERROR = 1e-3


def shared_architectures():
    modules = {module.name for module in pkgutil.iter_modules(mlx_lm.models.__path__)}
    return [name for name in architectures() if MODEL_REMAPPING.get(name, name) in modules]


def _add_older_settings(path):
    """mlx-lm looks for some settings where transformers 4, and so most published models, have them."""
    config = json.loads(path.read_text())
    rope = config.get("rope_parameters") or {}
    older = {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    older |= {"rope_scaling": None, "sliding_window_pattern": 2}
    if "hidden_size" in config and "num_attention_heads" in config:
        older["head_dim"] = config["hidden_size"] // config["num_attention_heads"]
    if "num_local_experts" in config:
        older["num_experts"] = config["num_local_experts"]
    path.write_text(json.dumps(older | config))


def _logits(folder):
    model, _ = load_model(folder)
    model.set_dtype(mx.float32)
    return np.array(model(mx.arange(3, 7)[None]))


def _fault(output, decoded):
    nc.convert(output, decoded, to="f32")
    try:
        actual, expected = _logits(output), _logits(decoded)
    except Exception as error:
        return describe(error)
    error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
    return None if error < _MOST_RELATIVE_ERROR else f"the logits differ by {error:.3g}"


def check(model_type, scratch):
    """The outcome, and its reason."""
    tiny = TinyModel(scratch)
    try:
        build(model_type, tiny)
        _add_older_settings(tiny.checkpoint / "config.json")
        _logits(tiny.checkpoint)
    except (Exception, SystemExit) as error:
        return "NOT RUN, as it fails unquantized", describe(error)
    try:
        report = nc.convert(tiny.checkpoint, scratch / "output", to="int4", runtime="mlx")
    except nc.CheckpointError as error:
        return REFUSED, str(error)
    fault = _fault(scratch / "output", scratch / "decoded")
    if report["runtimes"]["mlx"]["loads"]:
        return (SILENT_FAILURE, fault) if fault else (MATCHES, "")
    return (WARNED, fault) if fault else (FALSE_ALARM, "")


def prove(model_types):
    failing = []
    for model_type in model_types or shared_architectures():
        with tempfile.TemporaryDirectory() as scratch:
            outcome, reason = check(model_type, Path(scratch))
        print(f"{model_type}: {outcome}: {reason}".removesuffix(": "), flush=True)
        if outcome == SILENT_FAILURE:
            failing.append(model_type)
    if failing:
        raise SystemExit(f"Failures in {', '.join(failing)}")


if __name__ == "__main__":
    prove(sys.argv[1:])
