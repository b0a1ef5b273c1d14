"""The rows that are recorded in benchmarks/results: those of docs/performance.md, and their limits."""

import re

_FORMATS = "(float8_e4m3fn|float8_e5m2|float6_e3m2fn|float4_e2m1fn|int8|int4)"
_SHARES = rf"^(bf16 to {_FORMATS}|{_FORMATS} to bf16)$|quantize |^user kernel|^limit: "
_CLIFFS = r"stochastic|subnormal|without out|(mxfp4|nvfp4|int4_group), best|nvfp4, width (4097|101)|\((32, 1|1, 24)\)"
_ON_A_GPU = {"shares": _SHARES, "cliffs": _CLIFFS, "peers": "^(?!.*real weights)"}
_ON_ONE_THREAD = _ON_A_GPU | {
    "views": "^(bf16 to e4m3|quantize mxfp8|quantize nvfp4),",
    "fused": "^(?!limit)",
    "peers": "^(?!.*real weights|.*mxfp6)",
}
_ON_MANY_THREADS = _ON_ONE_THREAD | {
    "cliffs": rf"^(?=bf16 to e4m3|.*(nvfp4|best|without out|e4m3 in)).*({_CLIFFS})",
    "peers": r"^(?!.*mxfp6).*(?<!columns)(?<!transposed)(?<!swizzled), large",
    "overheads": None,
    "small": None,
}


def is_published(bench, suite, name):
    """A suite without a pattern is published whole, and one with None not at all."""
    patterns = _ON_A_GPU if bench.is_gpu else _ON_ONE_THREAD if bench.is_one_thread else _ON_MANY_THREADS
    pattern = patterns.get(suite, "")
    return pattern is not None and re.search(pattern, name) is not None
