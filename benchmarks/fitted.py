"""Time the schemes with fitted scales, beside ggml's encoders. It exits with 1 if a figure misses its target.

    python -m benchmarks.fitted --ggml build/ggml/src/libggml-cpu.so --json fitted.json

Both encoders read the same float32 weights of a language model, on equal threads, and end with ggml's bytes.
"""

import argparse
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

import narrowcast as nc
from benchmarks import data, operations
from benchmarks.products import ggml_peer
from benchmarks.provenance import provenance
from benchmarks.recorded import write
from benchmarks.schemes import FITTED
from benchmarks.timing import Bench, copy_rate
from narrowcast._api.ggml_records import from_records, records_shape, to_records
from narrowcast._spec.ggml import GGML_TYPES

RULES = ("fit", "best")
LEAST_OVER_GGML = {"q4_k": 10, "q6_k": 10, "q4_0": 4, "q8_0": 4}
"""For the default rule."""
LEAST_DECODING_SHARE = 0.8
ROWS_FOR_A_THREAD = 512
"""Of a call of ggml's slower encoders. They are bound by arithmetic, so a larger array would only take longer."""


class GgmlEncoder:
    """Its threads take equal shares of the rows, as those of `llama-quantize` do."""

    def __init__(self, library, scheme, weight, threads):
        self._ggml, self._type = ggml_peer.load(library), GGML_TYPES[scheme]
        self._weight, self._threads = weight, threads
        self.records = np.empty(records_shape(self._type, weight.shape), np.uint8)

    def __call__(self):
        with ThreadPoolExecutor(self._threads) as pool:
            shares = (np.array_split(array, self._threads) for array in (self._weight, self.records))
            list(pool.map(self._encode, *shares))

    def _encode(self, weight, records):
        self._ggml.quantize_chunk(self._type.number, weight.ctypes.data, records.ctypes.data, 0, *weight.shape, None)


def _squared_error(weight, q):
    return float(np.square(nc.dequantize(q) - weight).sum(dtype=np.float64))


def _error_ratios(library, scheme, weight):
    """Our squared error over ggml's, under each rule."""
    encoder = GgmlEncoder(library, scheme, weight, nc.get_num_threads())
    encoder()
    theirs = nc.Quantized(scheme=scheme, shape=weight.shape, **from_records(scheme, weight.shape, encoder.records))
    their_error = _squared_error(weight, theirs)
    return {rule: _squared_error(weight, nc.quantize(weight, scheme, rule=rule)) / their_error for rule in RULES}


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


def _speeds(bench, library, scheme):
    """Weights a second for each encoder, and the share of the copy rate at which ours are decoded."""
    weight = data.large(bench, "f32", "weights")
    count = weight.shape[0] * weight.shape[1]
    rates = {rule: count / bench.seconds(_our_encoder(scheme, weight, rule)) for rule in RULES}
    if library and scheme in GGML_TYPES and not bench.is_gpu:
        rows = weight if scheme[-2:] in ("_0", "_1") else weight[: ROWS_FOR_A_THREAD * bench.threads]
        rates["ggml"] = rows.size / bench.seconds(GgmlEncoder(library, scheme, rows, bench.threads))
    decoding = operations.dequantize(data.large(bench, "bf16", "weights"), scheme)
    return {"weights a second": rates, "decoding": decoding.moved / bench.seconds(decoding.call) / bench.copy_rate}


def misses(row):
    """The names of the row's figures that miss their targets."""
    rates = row.get("weights a second", {})
    if "ggml" in rates and rates["fit"] < LEAST_OVER_GGML.get(row["scheme"], 0) * rates["ggml"]:
        yield "fit"
    if row.get("decoding", 1) < LEAST_DECODING_SHARE:
        yield "decoding"
    if max(row.get("error", {"fit": 0}).values()) > 1:
        yield "error"


def _benches(options):
    benches = [Bench("cpu", threads, "CPU") for threads in options.threads or sorted({1, nc.get_num_threads()})]
    if torch.cuda.is_available():
        benches.append(Bench("cuda", 1, "CPU"))
    return benches


def _rows(options, library):
    schemes = options.schemes or FITTED
    if library:
        weights = np.concatenate([weight.ravel() for weight in data.linear_weights()[::9]]).astype(np.float32)
        weight = weights[: weights.size // data.WIDTH * data.WIDTH].reshape(-1, data.WIDTH)
        for scheme in filter(GGML_TYPES.__contains__, schemes):
            yield {"scheme": scheme, "error": _error_ratios(library, scheme, weight)}
    for bench in _benches(options):
        bench.activate()
        bench = replace(bench, copy_rate=copy_rate(bench))
        for scheme in schemes:
            yield {"scheme": scheme, "machine": bench.label, **_speeds(bench, library, scheme)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--schemes", nargs="+", choices=FITTED, help="default: all")
    parser.add_argument("--threads", nargs="+", type=int, help="default: one, and all")
    parser.add_argument("--ggml", type=Path, help="a natively built libggml-cpu.so; default: leave ggml out")
    parser.add_argument("--json", type=Path, help="write the rows here")
    parser.add_argument("--commit", help="the commit to record, for a copy that has no .git")
    options = parser.parse_args()
    library = options.ggml and str(options.ggml.resolve())
    run, rows = provenance(options.commit, ("numpy", "llvmlite", "torch")), []
    for row in _rows(options, library):
        rows.append(row)
        print(row, *(f"MISSED {name}" for name in misses(row)), flush=True)
        if options.json:
            write(options.json, run, rows)
    return int(any(name for row in rows for name in misses(row)))


if __name__ == "__main__":
    sys.exit(main())
