"""GPUs that the installed NVRTC does not know: newer ones get PTX, and older ones the advice to get an older NVRTC."""

import re
from unittest import mock

import pytest

import narrowcast as nc
from narrowcast._backends.cuda import backend as cuda
from narrowcast._backends.cuda import compiler
from narrowcast._backends.cuda import driver as binding
from tests import oracle
from tests.api.harness import Backend, Substitute, only
from tests.frameworks.calls import assert_all_right, call_all
from tests.oracle.inputs import hard_blocks, hard_values, normal

nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
X = normal((8, 128))


def loaded_images(capability, call):
    """What the driver of such a GPU is given to load, when the real NVRTC compiles for it."""
    driver = mock.Mock(name="driver")
    for function in ("cuInit", "cuCtxPushCurrent_v2", "cuLaunchKernelEx", "cuStreamSynchronize"):
        getattr(driver, function).return_value = 0
    images = []

    def query(function, kind, *arguments):
        if function == "cuDeviceGetAttribute":
            major, minor = divmod(capability, 10)
            return {75: major, 76: minor, 16: 132, 97: 99 * 1024}[arguments[0]]
        if function == "cuModuleLoadData":
            images.append(arguments[0])
        return 1

    with mock.patch.object(binding, "_driver", lambda: driver), mock.patch.object(binding, "_query", query):
        backend = cuda.CudaBackend(0, native=True)
        with Substitute("mocked driver", 0, lambda: backend).selected():
            call()
    return images


def knowing(monkeypatch, capabilities):
    monkeypatch.setattr(nvrtc, "nvrtcGetSupportedArchs", lambda: (nvrtc.nvrtcResult.NVRTC_SUCCESS, capabilities))


@pytest.mark.parametrize("capability", [80, 90, 100, 120])
def test_a_known_gpu_gets_machine_code(capability):
    (image,) = loaded_images(capability, lambda: nc.encode(X, "e2m1"))
    assert image.startswith(b"\x7fELF")


def test_a_newer_gpu_gets_ptx_that_any_later_one_can_run():
    newest = max(nvrtc.nvrtcGetSupportedArchs()[1])
    fp4, fp8 = loaded_images(990, lambda: (nc.encode(X, "e2m1"), nc.encode(X, "e4m3")))
    for image in (fp4, fp8):
        # The driver reads up to a zero byte. A target that ends in a or f would run on one family alone.
        assert image.endswith(b"\0") and re.search(rf"^\.target sm_{newest}$", image.decode(), re.MULTILINE)
    assert b"e2m1x2" not in fp4 and b"cvt.rn.satfinite.e4m3x2.f32" in fp8


def test_a_gpu_between_two_known_ones_gets_the_earlier_ones_ptx(monkeypatch):
    knowing(monkeypatch, [75, 80, 90])
    (image,) = loaded_images(89, lambda: nc.encode(X, "e4m3"))
    assert b".target sm_80\n" in image and b"e4m3x2" not in image


def test_ptx_forbids_the_driver_to_fuse_a_multiply_and_an_add():
    (image,) = loaded_images(990, lambda: nc.kernel(lambda a, b: a * b + a)(X, X))
    # Only an instruction that names no rounding may be fused.
    assert set(re.findall(r"\b(?:add|mul|fma)\.\S*f32\b", image.decode())) == {"add.rn.f32", "mul.rn.f32"}


def test_an_older_gpu_is_told_to_get_an_older_nvrtc():
    capability = 70 if nvrtc.nvrtcVersion()[1] >= 13 else 35
    for call in (lambda: loaded_images(capability, None), lambda: compiler.compile_source("", f"sm_{capability}")):
        with pytest.raises(nc.BackendError, match=rf"sm_{capability}: it needs an older NVRTC.*narrowcast\[cuda12\]"):
            call()


@only("cuda")
@pytest.mark.parametrize("newest", [75, 80, 89])
def test_a_real_driver_compiles_ptx_to_the_same_bits(backend, newest, monkeypatch):
    major, minor = backend.torch.cuda.get_device_capability()
    if 10 * major + minor <= newest:
        pytest.skip(f"this GPU is no newer than sm_{newest}")
    knowing(monkeypatch, [newest])
    through_ptx = cuda.CudaBackend(backend.torch.cuda.current_device(), native=True)
    assert through_ptx.architecture == f"compute_{newest}"
    monkeypatch.setattr(cuda, "cuda_backend", lambda *_: through_ptx)
    # Selecting a back end empties the caches of plans, before and after.
    with Backend("PTX", 0, environment={"NARROWCAST_NATIVE": "1"}).selected():
        assert_all_right(backend, call_all(nc, backend.put(X)), X)
        for format in ("e4m3", "e5m2", "e2m1", "int8"):
            backend.check("round", hard_values("float32", format), format)
        for scheme in ("nvfp4", "mxfp8", "int4_group"):
            backend.check("quantize", hard_blocks((64, 128), scheme, "float32"), scheme, rule="best")
        a, b = normal(4096), normal(4096, seed=1)
        result = nc.kernel(lambda a, b: a * b + a)(backend.put(a), backend.put(b))
        oracle.assert_same(backend.get(result), a * b + a)
    assert through_ptx._program.cache_info().currsize > 10
