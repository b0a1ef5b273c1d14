"""Humming, from the package humming-kernels, on the same codes as ours."""

import json
from functools import partial

import torch

import narrowcast as nc
from benchmarks.products.contenders import offset_codes

_SCALES = {
    "float8_e8m0fnu": ("float8e8m0", torch.float8_e8m0fnu),
    "float8_e4m3fn": ("float8e4m3", torch.float8_e4m3fn),
}


def weight_config(scheme):
    element = scheme.element
    if isinstance(element, nc.IntFormat):
        config = {"dtype": f"uint{element.bits}"}
    else:
        config = {"dtype": f"float{element.bits}e{element.exponent_bits}m{element.mantissa_bits}"}
    if scheme.block is None:
        return config | {"scale_type": "tensor", "scale_dtype": "float32"}
    rows, columns = scheme.block
    if rows > 1:
        return config | {"scale_type": "block", "group_size": columns, "group_size_n": rows}
    config |= {"scale_type": "channel"} if columns < 0 else {"scale_type": "group", "group_size": columns}
    if scheme.scale.name in _SCALES:
        config["scale_dtype"] = _SCALES[scheme.scale.name][0]
    if scheme.two_level:
        config["scale_2_type"] = "tensor"
    return config


def checkpoint_tensors(weight):
    """Humming packs the lowest bits first, as we do. It rounds float32 scales of rows and groups to bfloat16."""
    element, codes, scales = weight.scheme.element, weight.data, weight.scales
    if isinstance(element, nc.IntFormat):
        codes = offset_codes(weight)
        # Its integers have no fraction bits, so those of MXINT8 come off the scale's exponent.
        scales = scales - element.fraction_bits
    if weight.scheme.scale.name in _SCALES:
        scales = scales.view(_SCALES[weight.scheme.scale.name][1])
    tensors = {"weight": codes.view(torch.int32), "weight_scale": torch.atleast_1d(scales)}
    if weight.scheme.two_level:
        tensors["weight_scale_2"] = weight.tensor_scale.reshape(1)
    return tensors


class Humming:
    def __init__(self, weight, cases):
        from humming.forward import humming_forward
        from humming.layer import HummingLayer
        from humming.tune import get_heuristics_config

        with torch.device(weight.device):
            layer = HummingLayer(*weight.shape, weight_config(weight.scheme), torch_dtype=torch.bfloat16)
        layer.load_from_tensors(checkpoint_tensors(weight))
        layer.transform()
        self.arrays = {name: parameter.data for name, parameter in layer.named_parameters()}
        # Humming has a kernel for each range of rows, and would compile dozens. These are its choices for our rows.
        kernels = [
            [above, most, kernel]
            for above, most, kernel in get_heuristics_config(layer.humming_config)
            if any(above < case.rows <= most for case in cases)
        ]
        tuning = json.dumps(kernels)
        self._product = partial(humming_forward, layer.humming_config, locks=layer.locks, tuning_config=tuning)

    def bind(self, copy, x):
        return partial(self._product, x, **copy)
