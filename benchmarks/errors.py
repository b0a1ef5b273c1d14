"""The relative error of every named scheme on a real model's linear layers, under its default rule and under "best".

    python -m benchmarks.errors [MODEL]

It prints a Markdown table. Each matrix is quantized alone, as `nc.quantize` does it.
"""

import argparse
import math

import numpy as np
from huggingface_hub import hf_hub_download

import narrowcast as nc
from benchmarks.checkpoints import MODEL
from narrowcast._spec.parts import parts_of


def _stored_bytes(q):
    """In memory, a zero point or a nested scale takes a whole byte. Files pack them."""
    return sum(math.prod(part.shape(q.scheme, q.shape)) * _bits(part) / 8 for part in parts_of(q.scheme))


def _bits(part):
    return 8 if part.per == "value" else part.format.bits


def measure(weights, scheme, rule):
    """Bits per value, scales included, and the Frobenius norm of the error over that of the weights."""
    size = error = signal = 0.0
    for weight in weights:
        q, exact = nc.quantize(weight, scheme, rule=rule), nc.cast(weight, "float32")
        size += _stored_bytes(q)
        error += np.square(nc.dequantize(q) - exact).sum(dtype=np.float64)
        signal += np.square(exact).sum(dtype=np.float64)
    return 8 * size / sum(weight.size for weight in weights), math.sqrt(error / signal)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default=MODEL, help="a Hugging Face model id with one model.safetensors")
    tensors = nc.load_file(hf_hub_download(parser.parse_args().model, "model.safetensors"))
    weights = [weight for name, weight in tensors.items() if name.endswith("_proj.weight")]
    if not weights:
        parser.error("the model has no tensor whose name ends in _proj.weight")
    print("| Scheme | Bits per value | Default rule | `best` |\n|---|---|---|---|")
    for name in nc.SCHEMES:
        (bits, default), (_, best) = (measure(weights, name, rule) for rule in (None, "best"))
        print(f"| `{name}` | {bits:.2f} | {default:.4f} | {best:.4f} |", flush=True)


if __name__ == "__main__":
    main()
