"""Stores that go around the cache, which only large results take."""

import mmap
import platform
import sys

import numpy as np
import pytest

from narrowcast._backends.cpu import nontemporal
from narrowcast._backends.cpu.backend import CpuBackend
from tests import oracle
from tests.api.harness import expect, only
from tests.oracle.inputs import normal, random_bytes

pytestmark = pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="needs Linux on x86")


@only("cpu", "cpu-haswell", "cpu-nehalem")
@pytest.mark.parametrize("offset", [16, 2])
def test_results_are_right(backend, offset, monkeypatch):
    monkeypatch.setattr(nontemporal, "LEAST_ELEMENTS", 0)
    monkeypatch.setattr(nontemporal, "_SLOWER_WITH_THEM", ())
    bypassed, program = [], CpuBackend.program

    def watched(self, work, tiling):
        bypassed.append(tiling.nontemporal)
        return program(self, work, tiling)

    monkeypatch.setattr(CpuBackend, "program", watched)
    shape = (131, 1280)
    calls = [("decode", random_bytes(shape), "e4m3"), ("dequantize", oracle.quantize(normal(shape), "mxfp4"))]
    for call, *arguments in calls:
        expected = expect(call, *arguments, dtype="bf16")
        out, _ = backend.put_in_buffer(np.zeros_like(expected), offset, 0)
        bypassed.clear()
        backend.run_into(out, call, *arguments, dtype="bf16")
        oracle.assert_same(out, expected)
        assert any(bypassed) == (offset == 16)


def test_fresh_pages_get_ordinary_stores():
    pages = np.frombuffer(mmap.mmap(-1, 2**20), np.uint8)
    assert not nontemporal.pays_for(pages.ctypes.data, pages.nbytes)
    pages.fill(1)
    assert nontemporal.pays_for(pages.ctypes.data, pages.nbytes)
