"""RMSNorm and quantize in one kernel, as before the matrix products of a transformer layer.

Run it with `python examples/rms_norm_quantize.py`. The same kernel takes torch, CuPy and JAX arrays, on any device.
"""

import numpy as np

import narrowcast as nc

EPSILON = 1e-6


@nc.kernel
def rms_norm_quantize(x, weight, width, scheme, tensor_scale=None, swizzled=False):
    """`weight` is a vector, and `width` is its length. The normalized values are never stored."""
    mean_square = (x * x).sum() / width
    # One division for each row costs less than one for each value.
    factor = 1 / (mean_square + EPSILON).sqrt()
    return nc.quantize(x * factor * weight, scheme, tensor_scale=tensor_scale, swizzled=swizzled)


def main():
    random, rows, width = np.random.default_rng(0), 64, 4096
    x = nc.cast(random.normal(0, 3, (rows, width)), "bfloat16")
    weight = nc.cast(random.uniform(0.5, 1.5, width), "bfloat16")

    wide = x.astype(np.float64)
    exact = wide / np.sqrt(np.mean(wide**2, axis=-1, keepdims=True) + EPSILON) * weight.astype(np.float64)

    # A calibrated tensor scale saves NVFP4 a pass. It is the largest magnitude expected, over 6 * 448.
    options = {"fp8_channel": {}, "mxfp8": {}, "nvfp4": {"tensor_scale": 8 / (6 * 448), "swizzled": True}}
    errors = {}
    for scheme, keywords in options.items():
        q = rms_norm_quantize(x, weight, width, scheme, **keywords)
        errors[scheme] = np.linalg.norm(nc.dequantize(q) - exact) / np.linalg.norm(exact)
        print(f"{scheme:12} relative error {errors[scheme]:.3f}")
    return errors


if __name__ == "__main__":
    main()
