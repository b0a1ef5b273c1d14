"""The suites whose figure is a share of the copy rate: bytes read plus written per second, over those of a copy."""

from functools import partial

import narrowcast as nc
from benchmarks import fused_kernels, operations, schemes
from benchmarks.data import WIDTH, values

MX = ("mxfp8", "mxfp8_e5m2", "mxfp6_e3m2", "mxfp6_e2m3", "mxfp4", "mxint8")
SHORT_BLOCKS = (*MX, "nvfp4", "fp8_group", "int4_group")
_MXFP8_IN_COLUMNS = nc.Scheme("e4m3", (32, 1), "e8m0")

_EARLIER_BEST_ON_ONE_THREAD = {"mxfp4": 0.192, "nvfp4": 0.0645, "int4_group": 0.106}
_EARLIER_BEST_ON_16_THREADS = {"mxfp4": 0.194, "nvfp4": 0.0895, "int4_group": 0.137}
"""The shares that `rule="best"` reached at commit b813c04, by the raw results in commit 90a6604. The target is twice
these. A search is bound by arithmetic, so that means twice as fast only on a host like that one, a Sapphire Rapids.
"""


def _plain(bench, rows, dtype):
    return values(bench, (rows, WIDTH), dtype)


def _sliced(bench, rows, dtype):
    return values(bench, (rows, 2 * WIDTH), dtype)[:, :WIDTH]


def _transposed(bench, rows, dtype):
    return _plain(bench, rows, dtype).T


def _share(bench, make, dtype="bf16", least=None, view=_plain, in_cache=False):
    operation = make(view(bench, bench.cached_rows if in_cache else bench.size // WIDTH, dtype))
    seconds = bench.device_seconds(operation.call) if in_cache else bench.seconds(operation.call)
    return {"value": operation.moved / seconds / bench.copy_rate, "least": least, "seconds": seconds}


def _row(bench, name, make, dtype="bf16", *, view=_plain, one_thread=None, threads=None, gpu=None, h200=None):
    """It has a target for each kind of machine. Those for `gpu` were set on an H100, whose memory is slower."""
    if bench.label == "H200":
        least = h200
    elif bench.is_gpu:
        least = gpu
    else:
        least = one_thread if bench.is_one_thread else threads
    return name, partial(_share, bench, make, dtype, least, view)


def _within_the_cache(bench, name, make, view=_plain):
    """If this share is no higher than that of the large array, the limit is the kernel's instructions, not memory."""
    return f"limit: {name} within the cache", partial(_share, bench, make, view=view, in_cache=True)


def _quantize_targets(scheme):
    if scheme == "fp8_block":
        return {"one_thread": 0.5, "threads": 0.8, "gpu": 0.85}
    if scheme not in SHORT_BLOCKS:
        return {}
    return {
        "one_thread": 0.6 if scheme in MX else {"nvfp4": 0.4}.get(scheme),
        "threads": 0.8,
        "gpu": 0.9,
        "h200": None if scheme in MX else 0.85,
    }


def _casts(bench):
    row = partial(_row, bench, threads=0.8, gpu=0.9)
    for dtype in ("f32", "bf16", "f16"):
        for name, format in nc.FORMATS.items():
            if format.bits > 8 or (dtype == "f16" and name not in ("float8_e4m3fn", "float6_e3m2fn")):
                continue
            encoding = decoding = {}
            if name in ("float8_e4m3fn", "float8_e5m2"):
                encoding = {"gpu": 0.95, "one_thread": {"f32": 0.9, "bf16": 0.8}.get(dtype)}
                decoding = {"gpu": 0.95, "one_thread": {"f32": 0.9}.get(dtype)}
            elif (dtype, format.bits) == ("f32", 6):
                encoding = {"one_thread": 0.8}
            yield row(f"{dtype} to {name}", partial(operations.encode, format=name), dtype, **encoding)
            yield row(f"{name} to {dtype}", partial(operations.decode, format=name), dtype, **decoding)
    for source, target in (("f32", "bf16"), ("f32", "f16"), ("bf16", "f32"), ("f16", "bf16"), ("f64", "f32")):
        yield row(f"{source} to {target}", partial(operations.cast, dtype=target), source)
    yield row("interleaved int4 to e4m3fnuz", operations.int4_to_float8)


def _blocks(bench):
    row = partial(_row, bench)
    for scheme in schemes.PLAIN:
        quantize, dequantize = (partial(call, scheme=scheme) for call in (operations.quantize, operations.dequantize))
        yield row(f"quantize {scheme}", quantize, **_quantize_targets(scheme))
        if scheme in ("mxfp8", "mxfp4", "nvfp4", "fp8_group", "fp8_block", "int4_group"):
            yield _within_the_cache(bench, f"quantize {scheme}", quantize)
        yield row(f"dequantize {scheme}", dequantize, one_thread=0.8, threads=0.8, gpu=0.9)
    for scheme in _EARLIER_BEST_ON_ONE_THREAD:
        name, search = f"quantize {scheme} by search", partial(operations.quantize, scheme=scheme, rule="best")
        yield row(
            name,
            search,
            one_thread=2 * _EARLIER_BEST_ON_ONE_THREAD[scheme],
            threads=2 * _EARLIER_BEST_ON_16_THREADS[scheme],
            gpu={"nvfp4": 0.25}.get(scheme),
        )
        yield _within_the_cache(bench, name, search)


def shares(bench):
    """Share of the copy rate, on large arrays, into `out`."""
    row = partial(_row, bench)
    if not bench.is_gpu:
        yield row("limit: only reading, by NumPy", partial(operations.read, threads=bench.threads))
        yield row("limit: the system zeroing fresh pages", partial(operations.fault, threads=bench.threads))
    yield _within_the_cache(bench, "bf16 to float8_e4m3fn", partial(operations.encode, format="e4m3"))
    yield from _casts(bench)
    yield from _blocks(bench)
    yield row("user kernel: decode, multiply, add, encode", operations.fused_kernel)
    others = {
        "bf16 to e4m3, scaled": partial(operations.encode, format="e4m3", scale=0.01),
        "e4m3 to bf16, scaled": partial(operations.decode, format="e4m3", scale=0.01),
        "bf16 to e3m2, checked": partial(operations.encode, format="e3m2", packing="msb", overflow="raise"),
        "round bf16 to e4m3": partial(operations.round_trip, format="e4m3"),
        "transcode e4m3 to e5m2": partial(operations.transcode, source="e4m3", target="e5m2"),
        "pack 6 bits": partial(operations.pack, bits=6),
        "unpack 6 bits": partial(operations.unpack, bits=6),
        "codes_equal e4m3": operations.codes_equal,
        "quantize nvfp4, finding the tensor scale": partial(operations.quantize, scheme="nvfp4", tensor_scale=None),
        "fake_quantize mxfp4": partial(operations.fake_quantize, scheme="mxfp4"),
    }
    for name, make in others.items():
        yield row(name, make)


def views(bench):
    """Share of the copy rate, for large views, swizzled scales and blocks that run down the columns."""
    row = partial(_row, bench)
    schemes = ("mxfp8", "mxfp4", "nvfp4", "fp8_channel", "fp8_group", "fp8_block", "int4_group")
    casts = {f"bf16 to {format}": partial(operations.encode, format=format) for format in ("e4m3", "e2m1")}
    quantizers = {f"quantize {scheme}": partial(operations.quantize, scheme=scheme) for scheme in schemes}
    # A whole column of this array does not fit on the chip, so that a scale for each column needs two reads.
    down_columns = {name: None if "channel" in name else 0.85 for name in casts | quantizers}

    for name, make in (casts | quantizers).items():
        yield row(f"{name}, sliced", make, view=_sliced, gpu=0.9)
        yield row(f"{name}, transposed", make, view=_transposed, gpu=down_columns[name])
    for name, make in quantizers.items():
        yield row(f"{name}, axis=0", partial(make, axis=0), gpu=down_columns[name])
    yield row("fake_quantize mxfp8, axis=0", partial(operations.fake_quantize, scheme="mxfp8", axis=0), gpu=0.85)
    for call in (operations.quantize, operations.dequantize):
        for scheme in ("mxfp8", "mxfp4", "nvfp4"):
            yield row(f"{call.__name__} {scheme}, swizzled", partial(call, scheme=scheme, swizzled=True), gpu=0.9)
        yield row(f"{call.__name__} mxfp8, blocks of 32 x 1", partial(call, scheme=_MXFP8_IN_COLUMNS), gpu=0.85)

    yield row("limit: torch's copy, sliced", operations.torch_copy, view=_sliced)
    yield row("limit: torch's copy, transposed", operations.torch_copy, view=_transposed)
    for name in ("bf16 to e4m3", "quantize mxfp8", "quantize nvfp4"):
        yield _within_the_cache(bench, f"{name}, transposed,", (casts | quantizers)[name], _transposed)
    yield _within_the_cache(bench, "quantize nvfp4, swizzled,", partial(quantizers["quantize nvfp4"], swizzled=True))
    in_columns = partial(operations.quantize, scheme=_MXFP8_IN_COLUMNS)
    yield _within_the_cache(bench, "quantize mxfp8, blocks of 32 x 1,", in_columns)


def fused(bench):
    """Share of the copy rate, for a layer and `quantize` in one kernel, on large arrays."""
    for layer in fused_kernels.LAYERS:
        for scheme in fused_kernels.SCHEMES:
            name, make = f"{layer} to {scheme}", partial(fused_kernels.ours, layer=layer, scheme=scheme)
            # SiLU's exponential and division are bound by arithmetic.
            yield _row(bench, name, make, gpu=0.85 if layer == "RMSNorm" else None)
            yield _within_the_cache(bench, name, make)
