"""Loading a model as a user would, and running it."""

import re
import traceback
from pathlib import Path
from unittest import mock

import torch
from transformers import modeling_utils
from transformers.quantizers.base import SequentialLlama4TextExperts

from proofs.architectures.exceptions import GENERATE_OPTIONS

NEW_TOKENS = 2


class Mismatch(Exception):
    """A model loaded with no error, but it is not the model that was saved."""


def load_line(class_name, folder, *, dequantize=False):
    options = ", quantization_config=transformers.CompressedTensorsConfig(dequantize=True)" if dequantize else ""
    return f"import transformers; model = transformers.{class_name}.from_pretrained({str(folder)!r}{options})"


def load(line):
    """The model that a line of Python binds. transformers only logs the weights that it drops or makes up."""
    namespace = {}
    with mock.patch.object(modeling_utils, "log_state_dict_report", wraps=modeling_utils.log_state_dict_report) as log:
        try:
            exec(line, namespace)
        except RuntimeError as error:
            # When it cannot convert a weight, the error only refers to the log for the cause.
            if log.called and (causes := log.call_args.kwargs["loading_info"].conversion_errors):
                name = min(causes)
                cause = re.findall(r"^\w+Error: .*", causes[name], re.MULTILINE)
                raise Mismatch(f"cannot convert {name}: {' '.join(cause[-1:])}") from error
            raise
    info = log.call_args.kwargs["loading_info"]
    faults = {"missing": info.missing_keys, "unexpected": info.unexpected_keys, "mismatched": info.mismatched_keys}
    if any(faults.values()):
        raise Mismatch("; ".join(f"{kind} {first_few(keys)}" for kind, keys in faults.items() if keys))
    return namespace["model"]


def weights(model):
    """The model's tensors, under the names that they have when it is not quantized."""
    tensors = model.state_dict()
    for name, module in model.named_modules():
        # For compressed-tensors, transformers swaps Llama 4's stacked experts for a list.
        if isinstance(module, SequentialLlama4TextExperts):
            gate_up = [torch.cat([expert.gate_proj.weight, expert.up_proj.weight]).T for expert in module]
            tensors[f"{name}.gate_up_proj"] = torch.stack(gate_up)
            tensors[f"{name}.down_proj"] = torch.stack([expert.down_proj.weight.T for expert in module])
    return tensors


def first_few(names):
    names = sorted(map(str, names))
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def reader(model):
    """The part that takes the inputs. Qwen's omni models have no forward pass of their own."""
    return getattr(model, "thinker", model)


@torch.no_grad()
def forward(model, inputs):
    # A few models draw random numbers even in evaluation.
    torch.manual_seed(0)
    output = reader(model)(**inputs)
    if "text_embeds" in output and "image_embeds" in output:
        # The logits of CLIP and its like are one number for one pair.
        return torch.cat([output["text_embeds"].flatten(), output["image_embeds"].flatten()])
    return output["logits"] if "logits" in output else _first_tensor(output)


@torch.no_grad()
def generate(model, inputs):
    torch.manual_seed(0)
    prompt = {name: value for name, value in inputs.items() if name != "decoder_input_ids"}
    usual = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "num_beams": 1}
    return _first_tensor(model.generate(**prompt, **GENERATE_OPTIONS.get(model.config.model_type, usual)))


def _first_tensor(output):
    return output if isinstance(output, torch.Tensor) else _first_tensor(output[0])


def without_paths(text):
    return re.sub(r"(?<![\w.])/[^\s'\"`]+/", ".../", text)


def describe(error):
    """One line: the error, and the innermost function of transformers that it passed through."""
    if isinstance(error, Mismatch):
        return str(error)
    # Paths go before the message is cut, so that it is the same on every machine.
    message = without_paths(" ".join(str(error).split()))[:200]
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if "/transformers/" in frame.filename]
    place = f" (in {Path(frames[-1].filename).name}:{frames[-1].lineno}, {frames[-1].name})" if frames else ""
    return f"{type(error).__name__}: {message}{place}"
