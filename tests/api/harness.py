"""The back ends under test, and the comparison of a call on one of them with the oracle.

Tests hold their data as NumPy arrays. A back end carries them to its device and back as raw bytes, so no other
library's conversion takes part.
"""

import contextlib
import hashlib
import importlib.util
import itertools
import math
import os
import random
import shutil
import sys
from functools import cached_property, partial
from unittest import mock

import numpy as np
import pytest

import narrowcast as nc
from narrowcast._spec.schemes import FittedScheme
from narrowcast._spec.tables import TABLES
from tests import oracle
from tests.api.layouts import Strided
from tests.backends.cuda_model import modelled_cuda

STOCHASTIC = oracle.Stochastic(0x9F3C_51D7_0B64_E2A5, 12345)
ROUNDINGS = (*oracle.ROUNDINGS, STOCHASTIC)
OVERFLOWS = ("saturate", "nonfinite", "raise")


class Backend:
    """NumPy arrays. `share` is the part of each matrix of cases that runs here, as every case compiles a kernel."""

    def __init__(self, name, share, *, environment=None, options=None, cpu_flag=None):
        self.name, self.share, self.cpu_flag = name, share, cpu_flag
        self.environment, self.options = environment or {}, options or {}

    def __repr__(self):
        return self.name

    @cached_property
    def absence(self):
        """Why this back end cannot run here, or None."""
        if self.cpu_flag:
            import llvmlite.binding

            if not llvmlite.binding.get_host_cpu_features().get(self.cpu_flag):
                return f"this processor has no {self.cpu_flag}"
        return None

    @contextlib.contextmanager
    def selected(self):
        if not self.environment:
            yield
            return
        from narrowcast import _settings

        try:
            with pytest.MonkeyPatch.context() as patch:
                for name, value in self.environment.items():
                    patch.setenv(name, value)
                _settings.reload()
                yield
        finally:
            _settings.reload()

    def holds(self, dtype):
        """Whether this array library has a usable dtype of that name."""
        return True

    def require(self, dtype):
        if not self.holds(dtype.name):
            pytest.skip(f"the arrays of {self.name} cannot hold {dtype.name}")

    def upload(self, raw):
        return raw

    def reinterpret(self, raw, dtype, shape):
        return raw.view(dtype).reshape(shape)

    def restride(self, flat, shape, strides, start):
        """A view of a flat array. `strides` and `start` count bytes."""
        return np.ndarray(shape, flat.dtype, flat.view(np.uint8), start, strides)

    def get(self, array):
        assert type(array) is np.ndarray
        return array

    def put(self, array):
        return self.put_in_buffer(array, 0, 0)[0]

    def put_in_buffer(self, array, before, after):
        """A copy of `array` on the device, and the byte buffer in which it lies between runs of 0xA5."""
        self.require(array.dtype)
        raw = np.full(before + array.nbytes + after, 0xA5, np.uint8)
        raw[before : before + array.nbytes] = np.frombuffer(array.tobytes(), np.uint8)
        buffer = self.upload(raw)
        return self.reinterpret(buffer[before : before + array.nbytes], array.dtype, array.shape), buffer

    def translate(self, argument):
        """An argument of the oracle as one of the library."""
        if isinstance(argument, np.ndarray):
            return self.put(argument)
        if isinstance(argument, Strided):
            view = argument.view
            return self.restride(self.put(argument.buffer.view(view.dtype)), view.shape, view.strides, argument.start)
        if isinstance(argument, oracle.Stochastic):
            return nc.Stochastic(argument.seed, argument.offset)
        if isinstance(argument, oracle.Quantized):
            return nc.Quantized(**{name: self.translate(field) for name, field in argument._asdict().items()})
        return record(argument)

    def run(self, call, *arguments, **options):
        """Make a call, given by its name, or run a kernel. The result stays on the device."""
        function = call if callable(call) else getattr(nc, call)
        options = {name: self.translate(value) for name, value in options.items()}
        return function(*map(self.translate, arguments), **options, **self.options)

    def run_into(self, out, call, *arguments, **options):
        """As `run`, with an `out` that is on the device already."""
        function = call if callable(call) else getattr(nc, call)
        assert self.run(partial(function, out=out), *arguments, **options) is out

    def check_into_dirty_out(self, expected, call, *arguments, margin=256, **options):
        """Assert that the call writes every byte of its `out`, and none of the `margin` bytes to either side."""
        buffers = []

        def dirty(result):
            if isinstance(result, oracle.Quantized):
                return nc.Quantized(**{name: record(dirty(field)) for name, field in result._asdict().items()})
            if type(result) is tuple:
                return tuple(map(dirty, result))
            if not isinstance(result, np.ndarray):
                return result
            inverted = (~result.view(f"u{result.itemsize}")).view(result.dtype)
            out, buffer = self.put_in_buffer(np.asarray(inverted), margin, margin)
            buffers.append(buffer)
            return out

        out = dirty(expected)
        self.run_into(out, call, *arguments, **options)
        assert_same(self.fetch(out), expected)
        for buffer in map(self.get, buffers):
            assert (buffer[:margin] == 0xA5).all() and (buffer[-margin:] == 0xA5).all()

    def call(self, call, *arguments, **options):
        """Call the library, and bring the result back in the oracle's form."""
        return self.fetch(self.run(call, *arguments, **options))

    def fetch(self, result):
        if isinstance(result, tuple):
            return tuple(map(self.fetch, result))
        if not isinstance(result, nc.Quantized):
            return self.get(result)
        arrays = {name: getattr(result, name) for name in ("data", "scales", *oracle.FURTHER_PARTS)}
        parts = {name: self.get(array) for name, array in arrays.items() if array is not None}
        return oracle.Quantized(scheme=result.scheme, shape=result.shape, swizzled=result.swizzled, **parts)

    def check(self, call, *arguments, **options):
        """Assert that the call returns what the oracle's does, or refuses the same element. Returns the result."""
        try:
            expected = expect(call, *arguments, **options)
        except oracle.OutOfRange as refusal:
            with pytest.raises(nc.RangeError, match=refusal.cause) as caught:
                self.run(call, *arguments, **options)
            assert caught.value.index == refusal.index
            assert type(caught.value.value) is float
            oracle.assert_same(np.array(caught.value.value), np.array(refusal.value))
            return caught.value
        self.require((expected.scales if call == "quantize" else expected).dtype)
        actual = self.call(call, *arguments, **options)
        assert_same(actual, expected, dense(arguments[0]))
        return actual


class WebGPU(Backend):
    @cached_property
    def absence(self):
        if not importlib.util.find_spec("wgpu"):
            return "wgpu is not installed"
        import wgpu

        return None if wgpu.gpu.enumerate_adapters_sync() else "wgpu finds no adapter"


class Substitute(Backend):
    """Host arrays, with another of the library's back ends in the CPU's place."""

    def __init__(self, name, share, make, absence=None):
        super().__init__(name, share, environment={"NARROWCAST_NATIVE": "1"})
        self.make, self.absence = make, absence

    @contextlib.contextmanager
    def selected(self):
        with super().selected(), mock.patch("narrowcast._backends.cpu.backend.cpu_backend", lambda *_: self.make()):
            yield


def _model(architecture):
    """Slow, so it takes no sample of the matrices. tests/backends has cases chosen for it."""
    absence = None if sys.platform == "linux" and shutil.which("g++") else "the model of CUDA needs Linux and g++"
    return Substitute(f"model-{architecture}", 0, partial(modelled_cuda, architecture), absence)


class Torch(Backend):
    def __init__(self, name, share, device, **settings):
        super().__init__(name, share, **settings)
        self.device = device

    @cached_property
    def torch(self):
        return importlib.import_module("torch")

    @cached_property
    def absence(self):
        if not importlib.util.find_spec("torch"):
            return "torch is not installed"
        if self.device == "cuda" and not (self.torch.version.cuda and self.torch.cuda.is_available()):
            return "torch finds no CUDA device"
        return None

    def holds(self, dtype):
        narrow = (
            "float8_e4m3fn",
            "float8_e5m2",
            "float8_e4m3fnuz",
            "float8_e5m2fnuz",
            "float8_e8m0fnu",
            "int8",
            "uint8",
        )
        return dtype not in oracle.NARROW or dtype in narrow

    def upload(self, raw):
        return self.torch.from_numpy(raw).to(self.device, copy=True)

    def reinterpret(self, raw, dtype, shape):
        dtype = getattr(self.torch, dtype.name)
        if not raw.numel():  # torch will not view no bytes as another type
            return self.torch.empty(shape, dtype=dtype, device=self.device)
        return raw.view(dtype).reshape(shape)

    def restride(self, flat, shape, strides, start):
        if min(strides) < 0:  # torch has no negative strides, so the same values lie forwards
            last = sum((length - 1) * min(stride, 0) for length, stride in zip(shape, strides, strict=True))
            words = flat.view(getattr(self.torch, f"int{8 * flat.itemsize}"))
            forwards = self.restride(words, shape, list(map(abs, strides)), start + last)
            return forwards.flip([axis for axis, stride in enumerate(strides) if stride < 0]).view(flat.dtype)
        return flat.as_strided(shape, [stride // flat.itemsize for stride in strides], start // flat.itemsize)

    def get(self, array):
        assert isinstance(array, self.torch.Tensor) and array.device.type == self.device
        name = str(array.dtype).removeprefix("torch.")
        integers = array.view(getattr(self.torch, f"int{8 * array.element_size()}"))
        return integers.cpu().numpy().view(oracle.FORMATS[name].dtype if name in oracle.FORMATS else name)


class AsIfLarge:
    """Small arrays take the kernels of large ones, which the oracle would be slow to check."""

    @contextlib.contextmanager
    def selected(self):
        cuda = mock.patch.multiple("narrowcast._backends.cuda.schedule", _LARGEST_SMALL_ARRAY=0, _LARGEST_TINY_ARRAY=0)
        with super().selected(), cuda, mock.patch("narrowcast._backends.cpu.schedule._LARGEST_SMALL_ARRAY", 0):
            yield


class NumPyAsIfLarge(AsIfLarge, Backend):
    pass


class TorchAsIfLarge(AsIfLarge, Torch):
    pass


class CuPy(Backend):
    @cached_property
    def cupy(self):
        return importlib.import_module("cupy")

    @cached_property
    def absence(self):
        if not importlib.util.find_spec("cupy"):
            return "CuPy is not installed"
        return None if self.cupy.cuda.is_available() else "CuPy finds no CUDA device"

    def holds(self, dtype):
        return dtype not in oracle.FORMATS or hasattr(np, dtype)

    def upload(self, raw):
        return self.cupy.asarray(raw)

    def reinterpret(self, raw, dtype, shape):
        return raw.view(dtype).reshape(shape) if raw.size else self.cupy.empty(shape, dtype)

    def restride(self, flat, shape, strides, start):
        return self.cupy.ndarray(shape, flat.dtype, flat.data + start, strides)

    def get(self, array):
        assert isinstance(array, self.cupy.ndarray)
        return array.get()


_PORTABLE = {"NARROWCAST_NATIVE": "0"}
_FRESH_PLANS = {"NARROWCAST_NATIVE": "1"}
"""It changes nothing, but setting it empties the caches of plans."""
BACKENDS = {
    backend.name: backend
    for backend in (
        Backend("cpu", 1),
        NumPyAsIfLarge("cpu-large", 0.04, environment=_FRESH_PLANS),
        Backend("cpu-portable", 0.05, environment=_PORTABLE),
        Backend("cpu-haswell", 0.08, environment={"NARROWCAST_CPU": "haswell"}, cpu_flag="avx2"),
        Backend("cpu-nehalem", 0.03, environment={"NARROWCAST_CPU": "nehalem"}, cpu_flag="sse4.2"),
        Torch("cpu-torch", 0.03, "cpu"),
        WebGPU("webgpu", 0.015, options={"backend": "webgpu"}),
        Torch("cuda", 0.45, "cuda"),
        Torch("cuda-portable", 0.2, "cuda", environment=_PORTABLE),
        TorchAsIfLarge("cuda-large", 0.15, "cuda", environment=_FRESH_PLANS),
        CuPy("cuda-cupy", 0.03),
        _model("sm_80"),
        _model("sm_90"),
        _model("sm_100a"),
    )
}
HOST = BACKENDS["cpu"]
# These differ little from another back end, so their samples need not cover every value.
_SPOT_CHECKED = ("cpu-nehalem", "cpu-torch", "cuda-cupy", "model-sm_80", "model-sm_90", "model-sm_100a")
LIBRARIES = ("cpu", "cpu-torch", "webgpu", "cuda", "cuda-cupy")


def only(*names):
    """Run a test on these back ends alone."""
    return pytest.mark.parametrize("backend", names, indirect=True)


def matrix(*, on=BACKENDS, cover=(), where=None, thin=1, **axes):
    """Run a test over the product of `axes`: a fixed sample of it on each back end, sized by that one's share.

    A sample includes every value of the axes named in `cover`. `where` drops cases that make no sense, and `thin`
    scales every share. Axes called `source` and `dtype` name array types, which a back end may lack.
    NARROWCAST_TEST_ALL=1 runs everything everywhere.
    """
    cases = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    cases = [case for case in cases if where is None or where(**case)]
    labels = ["-".join(str(value).replace(" ", "") for value in case.values()) for case in cases]
    chosen = []
    for backend in map(BACKENDS.get, on):
        possible = [
            number
            for number, case in enumerate(cases)
            if all(backend.holds(case[axis]) for axis in ("source", "dtype") if axis in case)
        ]
        random.Random(backend.name + "".join(labels)).shuffle(possible)
        share = 1 if os.environ.get("NARROWCAST_TEST_ALL") == "1" else backend.share * thin
        quota, seen, sample = math.ceil(share * len(possible)), set(), []
        for number in possible if backend.name not in _SPOT_CHECKED else ():
            if fresh := {(axis, str(cases[number][axis])) for axis in cover} - seen:
                seen |= fresh
                sample.append(number)
        sample += [number for number in possible if number not in sample][: max(0, quota - len(sample))]
        chosen += [(number, backend.name) for number in sample]
    # One case's back ends run side by side, so that they share the oracle's answer.
    parameters = [pytest.param(name, *cases[n].values(), id=f"{name}-{labels[n]}") for n, name in sorted(chosen)]
    return pytest.mark.parametrize(("backend", *axes), parameters, indirect=["backend"])


def covering(counts, **axes):
    """Run a test on `counts[name]` cases on each back end, where the product of `axes` is far too large to sample.

    Each axis gives all its values before it repeats one, and so do the first two together, as pairs.
    NARROWCAST_TEST_ALL=1 runs every such pair everywhere.
    """
    parameters = []
    for name, count in counts.items():
        shuffler = random.Random(name + repr(axes))
        usable = [[value for value in values if _suits(name, axis, value)] for axis, values in axes.items()]
        first, second, *others = (shuffler.sample(values, len(values)) for values in usable)
        if os.environ.get("NARROWCAST_TEST_ALL") == "1":
            count = max(count, len(first) * len(second))
        cycles = [_shuffled_cycle(values, shuffler) for values in others]
        for number in range(count):
            # Once the two axes would fall into step, the second slips by one.
            slip = number // math.lcm(len(first), len(second))
            case = first[number % len(first)], second[(number + slip) % len(second)], *map(next, cycles)
            label = "-".join(str(value).replace(" ", "") for value in case)
            parameters.append(pytest.param(name, *case, id=f"{name}-{label}"))
    return pytest.mark.parametrize(("backend", *axes), parameters, indirect=["backend"])


def _suits(name, axis, value):
    if axis == "rows" and name.startswith("model"):
        # With more, `linear` would use NumPy's product, and not the kernel that is modelled.
        return value <= 128
    return axis != "dtype" or BACKENDS[name].holds(value)


def _shuffled_cycle(values, shuffler):
    while True:
        yield from shuffler.sample(values, len(values))


def record(argument):
    """The library's record for one of the oracle's. Anything else is returned as it is."""
    if isinstance(argument, oracle.Scheme):
        element, scale = record(argument.element), record(argument.scale)
        if argument.fitted:
            further = {"offset": scale if argument.offset else None, "super_block": 256 if argument.nested else None}
            return FittedScheme(element, argument.block, scale, zero_point=record(argument.zero_point), **further)
        return nc.Scheme(element, argument.block, scale, two_level=argument.two_level)
    if not isinstance(argument, oracle.Format):
        return argument
    if argument.name in oracle.FORMATS:
        return nc.get_format(argument.name)
    if argument.kind == "table":
        return TABLES[argument.name]
    if argument.is_integer:
        return nc.IntFormat(argument.bits, signed=argument.kind == "int", fraction_bits=argument.fraction_bits)
    return nc.FloatFormat(argument.exponent_bits, argument.mantissa_bits, specials=argument.kind, bias=argument.bias)


def allowed(format, overflow=None, packing=None, **_):
    """Whether a format takes this overflow policy and packing."""
    format = oracle.get_format(format)
    return (overflow != "nonfinite" or format.has_nan) and (packing != "interleaved" or format.bits == 4)


def dense(argument):
    """An argument as the oracle takes it: each `Strided` becomes a contiguous array."""
    if isinstance(argument, oracle.Quantized):
        return oracle.Quantized(*map(dense, argument))
    return argument.view.copy() if isinstance(argument, Strided) else argument


def _fingerprint(argument):
    if isinstance(argument, np.ndarray):
        return argument.dtype, argument.shape, hashlib.sha1(argument.tobytes()).digest()
    return tuple(map(_fingerprint, argument)) if isinstance(argument, tuple) else repr(argument)


_recent = {}


def expect(call, *arguments, **options):
    """The oracle's answer. The last few are kept."""
    arguments = tuple(map(dense, arguments))
    key = _fingerprint((call, *arguments, *options.items()))
    if key not in _recent:
        if len(_recent) == 8:
            del _recent[next(iter(_recent))]
        _recent[key] = getattr(oracle, call)(*arguments, **options)
    return _recent[key]


def assert_same(actual, expected, inputs=None):
    """As the oracle's, for a Quantized and a tuple of results too."""
    if type(expected) is tuple:
        assert type(actual) is tuple
        for got, wanted in zip(actual, expected, strict=True):
            assert_same(got, wanted, inputs)
        return
    if not isinstance(expected, oracle.Quantized):
        oracle.assert_same(actual, expected, inputs)
        return
    assert (actual.shape, actual.swizzled) == (expected.shape, expected.swizzled)
    assert actual.scheme == record(oracle.get_scheme(expected.scheme))
    for name in oracle.FURTHER_PARTS:
        if getattr(expected, name) is None:
            assert getattr(actual, name) is None
        else:
            oracle.assert_same(getattr(actual, name), getattr(expected, name))
    oracle.assert_same(actual.scales, expected.scales)
    oracle.assert_same(actual.data, expected.data, inputs)
