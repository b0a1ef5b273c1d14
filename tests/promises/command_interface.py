"""The `narrowcast` command as its users see it: from its help, its exit status and its output."""

import contextlib
import io
import json
import os
import re
import runpy
import sys
from pathlib import Path
from unittest import mock

import numpy as np

import narrowcast as nc

# The help gives choices in prose. So a release's choices are those words of its help that work in place of {}.
CHOICES = (
    "convert llama out --dry-run --to {}",
    "convert llama out --dry-run --to {} --for vllm",
    "convert llama out --dry-run --to fp8_channel --for {}",
    "convert flux out --dry-run --to e4m3 --for {}",
    "convert llama out --dry-run --to fp8_channel --activations {}",
    "convert llama out --dry-run --to fp8_block --layout {}",
    "convert gpt_oss out --dry-run --to mxfp4 --layout {}",
    "convert llama out --dry-run --to mxfp4 --rule {}",
    "convert llama out --dry-run --to nvfp4 --rule {}",
    "convert llama out --dry-run --to nvfp4 --set *.down_proj.weight={}",
    "formats {}",
    "emit {} --format e2m1",
    "emit cpp --format {}",
)
# In this order, since the later ones read what the first wrote.
JSON_COMMANDS = (
    "convert llama nvfp4 --to nvfp4 --json",
    "convert llama out --to mxfp4 --dry-run --json",
    "convert llama out --to int4_group --block 1x64 --threads 1 --skip *.q_proj.* --skip *.norm.* --json",
    "convert llama out --to fp8_channel --only *.q_proj.* --only *.down_proj.* --overwrite --json",
    "inspect nvfp4 --json",
    "compare llama nvfp4 --json",
)
_MODELS = {
    # the config, and each tensor's shape
    "llama": (
        {"model_type": "llama", "architectures": ["LlamaForCausalLM"]},
        {
            "model.layers.0.self_attn.q_proj.weight": (128, 128),
            "model.layers.0.mlp.down_proj.weight": (128, 128),
            "model.norm.weight": (128,),
        },
    ),
    "gpt_oss": (
        {"model_type": "gpt_oss", "architectures": ["GptOssForCausalLM"]},
        {"model.layers.0.mlp.experts.down_proj": (2, 64, 64), "model.layers.0.mlp.experts.gate_up_proj": (2, 64, 128)},
    ),
    "flux": ({"_class_name": "FluxTransformer2DModel"}, {"transformer_blocks.0.attn.to_q.weight": (128, 128)}),
}


def write_models():
    """Put the models that the commands above name in the current folder."""
    random = np.random.RandomState(0)
    for name, (config, shapes) in _MODELS.items():
        Path(name).mkdir()
        Path(name, "config.json").write_text(json.dumps(config))
        tensors = {tensor: nc.cast(random.normal(size=shape), "bfloat16") for tensor, shape in shapes.items()}
        stem = "diffusion_pytorch_model" if "_class_name" in config else "model"
        nc.save_file(tensors, Path(name, f"{stem}.safetensors"))


def run(line):
    """What `python -m narrowcast LINE` prints, or None if it fails. It runs in this process, to save the start-up."""
    output = io.TextIOWrapper(io.BytesIO(), encoding="utf-8", write_through=True)
    with (
        mock.patch.object(sys, "argv", ["narrowcast", *line.split()]),
        mock.patch.dict(os.environ, COLUMNS="200"),
        contextlib.redirect_stdout(output),
    ):
        try:
            runpy.run_module("narrowcast", run_name="__main__")
        except SystemExit as exit:
            if exit.code:
                return None
    return output.buffer.getvalue().decode()


def commands():
    listing = run("--help").partition("Commands:")[2]
    return re.findall(r"^  (\S+)", listing, re.MULTILINE)


def usage(command):
    """A command's arguments, and whether each flag takes a value, is required, or can be repeated."""
    text = run(f"{command} --help")
    arguments = text.partition("[OPTIONS]")[2].splitlines()[0].split()
    options = text.partition("Options:")[2].partition("Commands:")[0]
    flags = {}
    for entry in re.split(r"\n  (?=-)", options)[1:]:
        words = re.split(r"\s{2,}", entry)[0].replace(",", " ").split()
        kind = "a switch" if words[-1].startswith("-") else "takes a value"
        if "[required]" in entry:
            kind += ", required"
        if "Repeatable" in entry:
            kind += ", repeatable"
        flags |= {word: kind for word in words if word.startswith("-")}
    return {"arguments": " ".join("optional" if "[" in name else "required" for name in arguments), "flags": flags}


def usages():
    return {command: usage(command) for command in ("", *commands())}


def documented_words():
    text = run("formats") + "".join(run(f"{command} --help") for command in commands())
    # The help wraps its lines at hyphens too.
    text = re.sub(r"(?<=[a-z])-\n\s+", "-", text)
    return sorted(set(re.findall(r"\b[a-z][a-z0-9_-]*", text)))


def accepted(template, words):
    return [word for word in words if run(template.format(word)) is not None]


def _types(value):
    if isinstance(value, dict):
        return {key: _types(entry) for key, entry in value.items()}
    if type(value) in (int, float):
        return "number"
    return type(value).__name__


def json_types():
    """The keys that each of JSON_COMMANDS prints, at every depth, and the type of each value."""
    return {line: _types(json.loads(run(line))) for line in JSON_COMMANDS}
