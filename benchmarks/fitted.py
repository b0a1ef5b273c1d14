"""Time the schemes with fitted scales, beside ggml's encoders. It exits with 1 if a figure misses its target.

    python -m benchmarks.fitted --ggml build/ggml/src/libggml-cpu.so --json fitted.json

Both encoders read the same float32 values, on equal threads, and end with ggml's bytes.
"""

import argparse
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

import narrowcast as nc
from benchmarks import data, operations
from benchmarks.ggml_encoder import GgmlEncoder
from benchmarks.provenance import provenance
from benchmarks.recorded import write
from benchmarks.schemes import FITTED
from benchmarks.timing import Bench, copy_rate
from narrowcast._api.ggml_records import to_records
from narrowcast._spec.ggml import GGML_TYPES

RULES, DTYPES = ("fit", "best"), ("f32", "bf16")
LEAST_OVER_GGML = {"q4_k": 10, "q6_k": 10, "q4_0": 4, "q8_0": 4}
"""For the default rule."""
LEAST_DECODING_SHARE = 0.8
ROWS_FOR_A_THREAD = 4096
"""Of the matrix that is quantized. That is one layer of an 8B Llama for each thread."""


def _our_encoder(scheme, weight, rule):
    q = nc.quantize(weight, scheme, rule=rule)
    if scheme not in GGML_TYPES or not isinstance(weight, np.ndarray):
        return lambda: nc.quantize(weight, scheme, rule=rule, out=q)
    parts = {name: getattr(q, name) for name in {field.part for field in GGML_TYPES[scheme].fields}}
    records = to_records(scheme, weight.shape, parts)

    def encode():
        nc.quantize(weight, scheme, rule=rule, out=q)
        to_records(scheme, weight.shape, parts, out=records)

    return encode


def speeds(bench, library, scheme):
    """Weights a second for each encoder, and the share of the copy rate at which ours are decoded."""
    rows = bench.size // data.WIDTH if bench.is_gpu else ROWS_FOR_A_THREAD * bench.threads
    weight = data.values(bench, (rows, data.WIDTH), "f32")
    count = rows * data.WIDTH
    rates = {rule: count / bench.seconds(_our_encoder(scheme, weight, rule)) for rule in RULES}
    if library and scheme in GGML_TYPES and not bench.is_gpu:
        rates["ggml"] = count / bench.seconds(GgmlEncoder(library, scheme, weight, bench.threads))
    return {"weights a second": rates, "decoding": {dtype: _decoding(bench, scheme, dtype) for dtype in DTYPES}}


def _decoding(bench, scheme, dtype):
    operation = operations.dequantize(data.large(bench, dtype), scheme)
    return operation.moved / bench.seconds(operation.call) / bench.copy_rate


def misses(row):
    """The names of the row's figures that miss their targets."""
    rates = row["weights a second"]
    if "ggml" in rates and rates["fit"] < LEAST_OVER_GGML.get(row["scheme"], 0) * rates["ggml"]:
        yield "fit"
    yield from (dtype for dtype, share in row["decoding"].items() if share < LEAST_DECODING_SHARE)


def _benches(options):
    gpus = [Bench("cuda", 1, "CPU")] if torch.cuda.is_available() else []
    return gpus + [Bench("cpu", threads, "CPU") for threads in options.threads or sorted({1, nc.get_num_threads()})]


def _rows(options):
    for bench in _benches(options):
        bench.activate()
        bench = replace(bench, copy_rate=copy_rate(bench))
        for scheme in options.schemes or FITTED:
            yield {"scheme": scheme, "machine": bench.label, **speeds(bench, options.ggml, scheme)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--schemes", nargs="+", choices=FITTED, help="default: all")
    parser.add_argument("--threads", nargs="+", type=int, help="default: one, and all")
    parser.add_argument("--ggml", type=Path, help="a natively built libggml-cpu.so; default: leave ggml out")
    parser.add_argument("--json", type=Path, help="write the rows here")
    parser.add_argument("--commit", help="the commit to record, for a copy that has no .git")
    options = parser.parse_args()
    run, rows = provenance(options.commit, ("numpy", "llvmlite", "torch")), []
    for row in _rows(options):
        rows.append({**row, "missed": list(misses(row))})
        print(rows[-1], flush=True)
        if options.json:
            write(options.json, run, rows)
    return int(any(row["missed"] for row in rows))


if __name__ == "__main__":
    sys.exit(main())
