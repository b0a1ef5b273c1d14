"""Calls drawn at random: a shape, a layout for each array, a scheme or a format, and options."""

import math

import numpy as np

import narrowcast as nc
from tests import oracle
from tests.api.harness import ROUNDINGS, STOCHASTIC, allowed, assert_same, expect, record
from tests.api.kernel_functions import FUNCTIONS, arguments_for, evaluated
from tests.api.layouts import LAYOUTS, lay_out
from tests.oracle.inputs import hard_blocks, normal, random_bytes

_MOST_VALUES = 150_000


def _length(random):
    kind = random.random()
    if kind < 0.02:
        return 0
    if kind < 0.25:
        return random.randint(1, 9)
    if kind < 0.55:
        return random.randint(10, 300)
    if kind < 0.95:
        return random.choice([16, 32, 64, 96, 128, 256, 256, 384, 512, 1024])
    return random.choice([2048, 4096, 4099, 16384, 40_001])


def _shape(random):
    while True:
        rank = random.choice([1, 2, 2, 2, 2, 3, 3, 4])
        shape = (*(random.randint(1, 3) for _ in range(rank - 2)), *(_length(random) for _ in range(min(rank, 2))))
        if math.prod(max(length, 1) for length in shape) <= _MOST_VALUES:
            return shape


def _scheme(random):
    if random.random() < 0.55:
        return oracle.get_scheme(random.choice(list(oracle.SCHEMES)))
    element = oracle.get_format(random.choice(["e4m3", "e5m2fnuz", "e3m2", "e2m1", "e2m1", "int8", "int4", "int2"]))
    # A block's row is whole bytes.
    unit = 8 // math.gcd(8, element.bits)
    columns = random.choice([-1, unit, 16, 24, 32, 48, 128, 256, unit * random.randint(1, 40)])
    block = None if random.random() < 0.08 else (random.choice([1, 1, 1, 2, 3, 16, 32, 128, -1]), columns)
    scale = random.choice(["e8m0", "e4m3", "float16", "bfloat16", "float32"])
    return oracle.Scheme(element, block, scale, two_level=scale == "e4m3" and random.random() < 0.6)


def _quantize_options(random, scheme, shape):
    options = {"rule": random.choice([None, None, *scheme.rules])}
    if random.random() < 0.3:
        options["rounding"] = random.choice([STOCHASTIC, STOCHASTIC, *ROUNDINGS])
    if len(shape) > 1 and random.random() < 0.4:
        options["axis"] = random.choice([-2, len(shape) - 2])
    if scheme.block and random.random() < 0.4:
        options["swizzled"] = True
    if scheme.two_level and random.random() < 0.6:
        options["tensor_scale"] = random.choice([0.013, np.array(0.004, np.float32)])
    return options


class RandomCall:
    """Each `check_` method draws one call, and compares it with the oracle. `drawn` says what was drawn."""

    def __init__(self, backend, random):
        self.backend, self.random = backend, random
        self.shape = _shape(random)
        self.dtype = random.choice([name for name in (*oracle.WIDE[:3], "bfloat16") if backend.holds(name)])
        self.drawn = [self.shape, self.dtype]

    def _noted(self, choice):
        self.drawn.append(choice)
        return choice

    def _laid_out(self, x, dense_share=0.25):
        is_dense = self.random.random() < dense_share
        return lay_out(x, self._noted("dense" if is_dense else self.random.choice(list(LAYOUTS))))

    def _scheme(self):
        while not self.backend.holds((scheme := _scheme(self.random)).scale.name) and scheme.scale.is_wide:
            pass
        self.drawn.append(str(scheme))
        return scheme

    def _blocks(self, scheme):
        if 0 in self.shape or self.random.random() < 0.4:
            return normal(self.shape, self.dtype, seed=self.random.randrange(100))
        is_moderate = self.random.random() < 0.5
        return hard_blocks(self.shape, scheme, self.dtype, moderate=is_moderate, seed=self.random.randrange(16))

    def _compare(self, expected, call, *arguments, **options):
        self.drawn.append(options)
        if self._noted(self.random.choice(["new", "out"])) == "out":
            self.backend.check_into_dirty_out(expected, call, *arguments, **options)
        else:
            assert_same(self.backend.call(call, *arguments, **options), expected)

    def _check(self, call, *arguments, **options):
        self._compare(expect(self._noted(call), *arguments, **options), call, *arguments, **options)

    def check_quantize(self):
        scheme = self._scheme()
        options = _quantize_options(self.random, scheme, self.shape)
        self._check("quantize", self._laid_out(self._blocks(scheme)), scheme, **options)

    def check_fake_quantize(self):
        scheme = self._scheme()
        options = _quantize_options(self.random, scheme, self.shape)
        options.pop("swizzled", None)
        self._check("fake_quantize", self._laid_out(self._blocks(scheme)), scheme, **options)

    def check_dequantize(self):
        scheme = self._scheme()
        is_swizzled = bool(scheme.block) and self.random.random() < 0.4
        q = oracle.quantize(self._blocks(scheme), scheme, swizzled=self._noted(is_swizzled))
        q = q._replace(data=self._laid_out(q.data), scales=self._laid_out(q.scales))
        self._check("dequantize", q, dtype=self.dtype)

    def check_elements(self):
        random = self.random
        format = self._noted(random.choice(["e4m3", "e5m2", "e3m2", "e2m1", "e2m1", "int4", "int8", "int2", "e8m0"]))
        packing = random.choice([each for each in (None, "lsb", "msb", "interleaved") if allowed(format, None, each)])
        bits, x = oracle.get_format(format).bits, normal(self.shape, self.dtype, 3)
        codes = oracle.pack(random_bytes(self.shape), bits, packing)
        if packing and codes.shape[-1] % 4 == 0 and random.random() < 0.5:
            codes = codes.view(self._noted("int32"))
        reading = {"count": self.shape[-1]} if packing and codes.itemsize == 1 else {}
        options = {"rounding": random.choice([None, STOCHASTIC, "up"]), "scale": random.choice([None, 0.3])}
        match random.choice(["cast", "encode", "round", "decode", "transcode", "pack", "unpack", "raise"]):
            case "cast":
                self._check("cast", self._laid_out(x), random.choice(["f16", "float32", "float64", "int8"]))
            case "encode":
                self._check("encode", self._laid_out(x), format, packing=packing, **options)
            case "round":
                self._check("round", self._laid_out(x), format, **options)
            case "decode":
                self._check("decode", self._laid_out(codes), format, packing=packing, dtype=self.dtype, **reading)
            case "transcode":
                arguments = self._laid_out(codes), format, random.choice(["e4m3", "e2m3", "e2m1"])
                self._check("transcode", *arguments, source_packing=packing, packing="lsb", **reading, **options)
            case "pack":
                self._check("pack", self._laid_out(random_bytes(self.shape)), bits, packing or "lsb")
            case "unpack":
                self._check("unpack", self._laid_out(codes), bits, packing or "lsb", **reading)
            case "raise":
                self.backend.check("encode", self._laid_out(x), format, packing=packing, overflow=self._noted("raise"))

    def check_kernel(self):
        """Of one to three results, each a value, a reduction of one, or a quantization."""
        random = self.random
        x = self._blocks("mxfp4")
        arguments = [self._laid_out(array, dense_share=0.6) for array in arguments_for(x)]
        names = [name for name in FUNCTIONS if name != "layer_norm" or self.backend.holds("bfloat16")]
        kinds = ["value", "quantize", "quantize", "quantize", *(["sum", "max"] if self.shape[-1] else [])]
        results, expected = [], []
        for _ in range(random.choice([1, 1, 1, 2, 3])):
            function, kind = FUNCTIONS[self._noted(random.choice(names))], self._noted(random.choice(kinds))
            if kind == "quantize":
                scheme = self._scheme()
                options = self._noted(_quantize_options(random, scheme, self.shape))
                expected.append(oracle.quantize(evaluated(function, *arguments), scheme, **options))
                results.append(_quantized(function, scheme, options))
            else:
                results.append(function if kind == "value" else _reduced(function, kind))
                expected.append(evaluated(results[-1], *arguments))

        @nc.kernel
        def kernel(*traced, seed, scale):
            given = {"seed": seed, "scale": scale}
            return tuple(each(*traced, **given) if hasattr(each, "quantizes") else each(*traced) for each in results)

        self._compare(tuple(expected), kernel, *arguments, seed=STOCHASTIC, scale=np.array(0.004, np.float32))


def _reduced(function, reduction):
    return lambda *arguments: getattr(function(*arguments), reduction)()


def _quantized(function, scheme, options):
    def result(*arguments, seed, scale):
        given = dict(options)
        if options.get("rounding") is STOCHASTIC:
            given["rounding"] = seed
        if isinstance(options.get("tensor_scale"), np.ndarray):
            given["tensor_scale"] = scale
        return nc.quantize(function(*arguments), record(scheme), **given)

    result.quantizes = True
    return result


KINDS = [name.removeprefix("check_") for name in vars(RandomCall) if name.startswith("check_")]
