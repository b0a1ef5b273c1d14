"""SiLU-gate and quantize in one kernel, as before the down projection of a transformer's MLP.

Run it with `python examples/silu_gate_quantize.py`. The same kernel takes torch, CuPy and JAX arrays, on any device.
"""

import numpy as np

import narrowcast as nc


@nc.kernel
def silu_gate_quantize(gate, up, scheme, tensor_scale=None, swizzled=False):
    silu = gate / (1 + (-gate).exp())
    return nc.quantize(silu * up, scheme, tensor_scale=tensor_scale, swizzled=swizzled)


def main():
    rows, width = 64, 4096
    # One matrix product makes both halves. They are views, which the kernel reads without a copy.
    projected = nc.cast(np.random.default_rng(0).normal(size=(rows, 2 * width)), "bfloat16")
    gate, up = projected[:, :width], projected[:, width:]

    wide_gate, wide_up = gate.astype(np.float64), up.astype(np.float64)
    exact = wide_gate / (1 + np.exp(-wide_gate)) * wide_up

    # A calibrated tensor scale saves NVFP4 a pass. It is the largest magnitude expected, over 6 * 448.
    options = {"fp8_group": {}, "mxfp8": {}, "nvfp4": {"tensor_scale": 16 / (6 * 448), "swizzled": True}}
    errors = {}
    for scheme, keywords in options.items():
        q = silu_gate_quantize(gate, up, scheme, **keywords)
        errors[scheme] = np.linalg.norm(nc.dequantize(q) - exact) / np.linalg.norm(exact)
        print(f"{scheme:12} relative error {errors[scheme]:.3f}")
    return errors


if __name__ == "__main__":
    main()
