"""The seconds that the first calls of a process take, as JSON: `python -m benchmarks.first_calls DEVICE`."""

import json
import sys
import time

import ml_dtypes
import numpy as np


def main(device):
    x = np.random.default_rng(0).standard_normal((64, 4096)).astype(ml_dtypes.bfloat16)
    if device == "cuda":
        import torch

        x = torch.from_numpy(x.view(np.int16)).view(torch.bfloat16).cuda()
    seconds = {}

    def record(name, call):
        start = time.perf_counter()
        result = call()
        seconds[name] = time.perf_counter() - start
        return result

    nc = record("import", lambda: __import__("narrowcast"))
    record("cast, loading the compiler", lambda: nc.cast(x, "e4m3"))
    record("encode", lambda: nc.encode(x, "e3m2", packing="lsb"))
    record("quantize mxfp4", lambda: nc.quantize(x, "mxfp4"))
    record("quantize nvfp4, best", lambda: nc.quantize(x, "nvfp4", rule="best", tensor_scale=1.0))
    print(json.dumps(seconds))


if __name__ == "__main__":
    main(sys.argv[1])
