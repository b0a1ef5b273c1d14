"""Building a tiny random bfloat16 model of an architecture, with inputs that it is known to run on."""

import contextlib
import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from transformers.models.auto import modeling_auto

from proofs.architectures import running
from proofs.architectures.configs import tiny_config
from proofs.architectures.exceptions import CLASSES, TEXT_ONLY
from proofs.architectures.inputs import candidates

MOST_PARAMETERS = 60_000_000

# A model type that serves several tasks is built for the first, whose model has the most parts.
_TASKS = (
    *("IMAGE_TEXT_TO_TEXT", "MULTIMODAL_LM"),
    *("SPEECH_SEQ_2_SEQ", "CTC", "TDT", "RNNT"),
    *("SEQ_TO_SEQ_CAUSAL_LM", "MASKED_LM", "CAUSAL_LM"),
    *("TEXT_TO_WAVEFORM", "TEXT_TO_SPECTROGRAM", "AUDIO_CLASSIFICATION", "AUDIO_FRAME_CLASSIFICATION"),
    *("VISUAL_QUESTION_ANSWERING", "DOCUMENT_QUESTION_ANSWERING", "RETRIEVAL", "ZERO_SHOT_IMAGE_CLASSIFICATION"),
    *("SEQUENCE_CLASSIFICATION", "TOKEN_CLASSIFICATION", "QUESTION_ANSWERING", "TEXT_ENCODING"),
)


def architectures():
    """The name of the model class for each model type."""
    classes = {}
    for task in reversed(_TASKS):
        classes |= getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES")
    return dict(sorted((classes | CLASSES).items()))


@dataclass(frozen=True)
class TinyModel:
    """A folder with the checkpoint in model/, its inputs in inputs.pt, and what is known of it in facts.json."""

    folder: Path

    @property
    def checkpoint(self):
        return self.folder / "model"

    def facts(self):
        return json.loads((self.folder / "facts.json").read_text())

    def inputs(self):
        return torch.load(self.folder / "inputs.pt")

    def is_built(self):
        return (self.folder / "facts.json").exists() and self.facts()["transformers"] == transformers.__version__


def build(model_type, tiny):
    """Raises whatever transformers does, if the architecture cannot be built, saved, loaded again and run."""
    class_name = architectures()[model_type]
    model_class = getattr(transformers, class_name)
    with torch.device("meta"):
        size = model_class._from_config(tiny_config(model_type)).num_parameters()
    if size > MOST_PARAMETERS:
        raise ValueError(f"it still has {size:,} parameters when shrunk")
    torch.manual_seed(0)
    model = model_class._from_config(tiny_config(model_type), dtype=torch.bfloat16)
    _randomize(model)
    shutil.rmtree(tiny.checkpoint, ignore_errors=True)
    model.save_pretrained(tiny.checkpoint)
    # That recorded the first parameter's dtype, which a few models keep in float32.
    model.config.dtype = torch.bfloat16
    model.config.save_pretrained(tiny.checkpoint)
    if model_type == "qwen2_5_omni":
        # It does not load without its table of speakers.
        torch.save({"Chelsie": {}}, tiny.checkpoint / "spk_dict.pt")

    model = running.load(running.load_line(class_name, tiny.checkpoint))
    inputs = _accepted_inputs(model)
    generating = next((kind for kind in inputs if _generates(model, inputs[kind])), None)
    facts = {"class": class_name, "inputs": list(inputs), "generates_from": generating}
    torch.save(inputs, tiny.folder / "inputs.pt")
    (tiny.folder / "facts.json").write_text(json.dumps(facts | {"transformers": transformers.__version__}))


@torch.no_grad()
def _randomize(model):
    """Give every layer a real effect. Many models start with gates or whole branches at zero, which would hide one."""
    for name, weight in model.named_parameters():
        if not weight.is_floating_point():
            continue
        noise = torch.randn(weight.shape)
        if weight.squeeze().ndim > 1:
            fan_in = weight[0].numel() if "conv" in name or weight.ndim > 3 else weight.shape[-1]
            # Each matrix has its own magnitude, so that no other's scale would do for it.
            values = noise * fan_in**-0.5 * (0.5 + torch.rand(()))
        elif name.endswith("bias"):
            values = noise / 10
        elif weight.numel() and weight.abs().max() < 0.2:
            values = 0.5 + noise / 10
        else:
            values = weight * (1 + noise / 10)
        weight.copy_(values.bfloat16())
    for buffer in model.buffers():
        if buffer.is_floating_point():
            buffer.copy_(buffer.bfloat16())


def _accepted_inputs(model):
    """For each of text, image and audio that the model can be made to read, the arguments that hold it."""
    accepted, errors = {}, []
    for kind in ("text",) if model.config.model_type in TEXT_ONLY else ("image", "audio", "text"):
        if kind == "text" and any("input_ids" in inputs for inputs in accepted.values()):
            continue
        for inputs in candidates(running.reader(model), kind):
            try:
                _try_inputs(model, kind, inputs)
            except Exception as error:
                errors.append(error)
            else:
                accepted[kind] = inputs
                break
    if not accepted:
        raise errors[-1]
    return accepted


def _try_inputs(model, kind, inputs):
    output = running.forward(model, inputs)
    if output.isnan().any() or output.min() == output.max():
        raise ValueError("its output is NaN or constant")
    if not torch.equal(output, running.forward(model, inputs)):
        raise ValueError("its output changes from run to run")
    if kind != "text":
        # The picture or sound is the first argument.
        name, media = next(iter(inputs.items()))
        if torch.equal(output, running.forward(model, inputs | {name: media.abs()})):
            raise ValueError(f"it ignores the {kind}")


def _generates(model, inputs):
    with contextlib.suppress(Exception):
        running.generate(model, inputs)
        return True
    return False
