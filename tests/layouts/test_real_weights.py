"""On real weights, what we write has no more error than the encoder of the tool that owns the layout."""

import huggingface_hub
import numpy as np
import pytest
from safetensors import safe_open

from tests.checkpoint import files


def by_mlx(weight, **settings):
    import torch

    mx = pytest.importorskip("mlx.core")
    codes, *parts = mx.quantize(mx.array(weight.float().numpy()).astype(mx.bfloat16), **settings)
    parts = [part if part.dtype == mx.uint8 else part.astype(mx.float32) for part in parts]
    return torch.from_numpy(np.array(mx.dequantize(codes, *parts, **settings, dtype=mx.float32)))


def by_bitsandbytes(weight):
    functional = pytest.importorskip("bitsandbytes.functional")
    return functional.dequantize_4bit(*functional.quantize_4bit(weight.float(), quant_type="nf4"))


def by_compressed_tensors(weight):
    quantization = pytest.importorskip("compressed_tensors.quantization")
    arguments = quantization.QuantizationArgs(num_bits=4, symmetric=False, group_size=64)
    groups = weight.unflatten(1, (-1, 64))
    scales, zero_points = quantization.utils.calculate_qparams(groups.amin(-1), groups.amax(-1), arguments)
    return quantization.fake_quantize(weight, scales, zero_points, arguments)


IN_64 = {"block": (1, 64)}
CASES = {
    **{f"MLX, {n} bits": ({"to": f"uint{n}_affine"}, by_mlx, {"bits": n}) for n in (2, 3, 4, 5, 6, 8)},
    **{f"MLX, {mode}": ({"to": mode, "layout": "mlx"}, by_mlx, {"mode": mode}) for mode in ("mxfp4", "mxfp8", "nvfp4")},
    "bitsandbytes": ({"to": "nf4"}, by_bitsandbytes, {}),
    "compressed-tensors": ({"to": "uint4_group", **IN_64}, by_compressed_tensors, {}),
    "GPTQ, zero points": ({"to": "uint4_group", "layout": "gptq", **IN_64}, None, {"symmetric": False}),
    "GPTQ, symmetric": ({"to": "int4_group", "layout": "gptq", **IN_64}, None, {"symmetric": True}),
}


def test_our_error_is_no_larger(tmp_path, auto_round, smollm2, converted, decoded):
    with safe_open(huggingface_hub.hf_hub_download(smollm2, "model.safetensors"), "pt") as file:
        names = ("0.self_attn.k_proj", "11.mlp.down_proj", "29.mlp.up_proj")
        weights = {name: file.get_tensor(name)[:128] for name in (f"model.layers.{x}.weight" for x in names)}
    wide = {name: weight.float().numpy() for name, weight in weights.items()}
    source = files.write(tmp_path / "source", {name: x.astype(files.BF16) for name, x in wide.items()})
    ratios = {}
    for case, (options, encode, settings) in CASES.items():
        ours = decoded(converted(source, rule="best", **options))
        if encode:
            theirs = {name: encode(weight, **settings).float().numpy() for name, weight in weights.items()}
        else:
            theirs = {name: auto_round("rounded", weight, **settings) for name, weight in wide.items()}
        errors = [[files.relative_error(wide[name], side[name]) for name in wide] for side in (ours, theirs)]
        ratios[case] = round(float(np.divide(*errors).max()), 4)
    print(ratios)
    assert max(ratios.values()) <= 1, ratios
