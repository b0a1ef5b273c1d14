"""One sound layer `a` in each layout: its tensors, and its quantization_config."""

import json

import numpy as np

from narrowcast._spec.tables import NF4
from tests.checkpoint import files
from tests.layouts.checks import gptq_tensors


def json_tensor(value):
    return np.frombuffer(json.dumps(value).encode(), np.uint8)


STATE = "a.weight.quant_state.bitsandbytes__nf4"
NF4_STATE = {"quant_type": "nf4", "blocksize": 64, "shape": [8, 64], "nested_blocksize": 256, "nested_offset": 0.5}
_SCALES = np.ones((32, 2), np.float16)

SAMPLES = {
    "gptq": (
        gptq_tensors(files.random_bytes(32, 64), np.full((32, 2), 7), _SCALES, np.arange(64) // 32, 4),
        {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True, "dynamic": None, "meta": None},
    ),
    "awq": (
        {"a.qweight": np.ones((64, 4), np.int32), "a.qzeros": np.ones((2, 4), np.int32), "a.scales": _SCALES.T},
        {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True, "version": "gemm"},
    ),
    "mlx": (
        {"a.weight": np.ones((32, 8), np.uint32), "a.scales": _SCALES, "a.biases": _SCALES},
        {"bits": 4, "group_size": 32, "mode": "affine", "a": True},
    ),
    "nf4": (
        {
            **{"a.weight": files.random_bytes(256, 1), "a.weight.absmax": files.random_bytes(8)},
            **{"a.weight.quant_map": np.float32(NF4.values), STATE: json_tensor(NF4_STATE)},
            **{"a.weight.nested_absmax": np.ones(1, "f4"), "a.weight.nested_quant_map": np.ones(256, "f4")},
        },
        {"quant_method": "bitsandbytes", "load_in_4bit": True},
    ),
    "int8": (
        {"a.weight": np.ones((8, 64), np.int8), "a.SCB": np.ones(8, "f4"), "a.weight_format": np.zeros((), "u1")},
        {"load_in_8bit": True},
    ),
    "comfyui": (
        {
            **{"a.weight": files.random_bytes(16, 16), "a.weight_scale": np.ones((128, 4), files.E4M3)},
            **{
                "a.weight_scale_2": np.ones((), "f4"),
                "a.comfy_quant": json_tensor({"format": "nvfp4", "orig_shape": None}),
            },
        },
        {},
    ),
}


def save_denoiser(path):
    """A few tensors with the names of Flux's single file."""
    modules = ("img_in", "double_blocks.0.img_attn.qkv", "double_blocks.0.img_mlp.0", "final_layer.linear")
    files.save_file({f"{module}.weight": files.weights(64, 64) for module in modules}, path)
