"""The relative error of every named scheme on a real model's linear layers, under its default rule and under "best".

    python -m benchmarks.errors [MODEL] [--ggml libggml-base.so]

It prints a Markdown table. Each matrix is quantized alone, as `nc.quantize` does it. ggml's encoders take whole super
blocks only, so for its schemes each matrix is first laid out in rows of one super block.
"""

import argparse
import math
from functools import partial

import numpy as np
from huggingface_hub import hf_hub_download

import narrowcast as nc
from benchmarks.checkpoints import MODEL
from benchmarks.ggml_encoder import GgmlEncoder
from benchmarks.markdown import table
from benchmarks.schemes import FITTED
from narrowcast._api.ggml_records import from_records
from narrowcast._spec.ggml import GGML_TYPES
from narrowcast._spec.parts import parts_of
from narrowcast._spec.schemes import SUPER_BLOCK


def _stored_bits(q):
    """In memory, a zero point or a nested scale takes a whole byte. Files pack them."""
    entries = {part: math.prod(part.shape(q.scheme, q.shape)) for part in parts_of(q.scheme)}
    return sum(count * (8 if part.per == "value" else part.format.bits) for part, count in entries.items())


def measure(weights, quantize):
    """Bits per value, scales included, and the Frobenius norm of the error over that of the weights."""
    bits = error = signal = 0.0
    for weight in weights:
        exact = nc.cast(weight, "float32")
        q = quantize(exact)
        bits += _stored_bits(q)
        error += np.square(nc.dequantize(q) - exact).sum(dtype=np.float64)
        signal += np.square(exact).sum(dtype=np.float64)
    return bits / sum(weight.size for weight in weights), math.sqrt(error / signal)


def _by_ggml(library, scheme, weight):
    records = GgmlEncoder(library, scheme, weight, nc.get_num_threads())()
    return nc.Quantized(scheme=scheme, shape=weight.shape, **from_records(scheme, weight.shape, records))


def _line(weights, scheme, library):
    is_ggmls = scheme in FITTED and scheme in GGML_TYPES
    if is_ggmls:
        weights = [weight.reshape(-1, SUPER_BLOCK) for weight in weights]
    bits, default = measure(weights, partial(nc.quantize, scheme=scheme))
    _, best = measure(weights, partial(nc.quantize, scheme=scheme, rule="best"))
    theirs = f"{measure(weights, partial(_by_ggml, library, scheme))[1]:.4f}" if library and is_ggmls else ""
    return [f"`{scheme}`", f"{bits:.2f}", f"{default:.4f}", f"{best:.4f}", theirs]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default=MODEL, help="a Hugging Face model id with one model.safetensors")
    parser.add_argument("--ggml", help="also measure the encoders of this library")
    options = parser.parse_args()
    tensors = nc.load_file(hf_hub_download(options.model, "model.safetensors"))
    weights = [weight for name, weight in tensors.items() if name.endswith("_proj.weight")]
    if not weights:
        parser.error("the model has no tensor whose name ends in _proj.weight")
    lines = [_line(weights, scheme, options.ggml) for scheme in nc.SCHEMES]
    print(table(["Scheme", "Bits per value", "Default rule", "`best`", "ggml"], lines))


if __name__ == "__main__":
    main()
