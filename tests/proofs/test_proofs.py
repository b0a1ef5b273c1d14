"""A quick part of each check in proofs/, and that each can fail."""

import json
import shutil
import signal
import subprocess
import sys
from fractions import Fraction

import numpy as np
import pytest
from packaging.version import Version

from proofs import division, headers, large, mutations, sweep, versions
from proofs.commands import ROOT, run
from tests import oracle
from tests.api.harness import HOST, matrix, only

needs_mprotect = pytest.mark.skipif(sys.platform == "win32", reason="this system has no mprotect")


@matrix(on=("cpu", "cpu-torch", "cuda"), format=oracle.NARROW)
def test_the_sweep_around_the_ends_of_each_range(backend, format):
    (case, *_), length = sweep.cases([format]), 2**18
    starts = sweep.runs(case)[0]
    edges = (*starts[:4], *starts[len(starts) // 2 - 4 : len(starts) // 2 + 4], *starts[-4:])
    firsts = sorted({(edge - step) % 2**32 // length * length for edge in edges for step in (0, 1)})
    assert sweep.sweep(backend, [case], length, firsts) >= 4 * length


@pytest.mark.parametrize("format", oracle.NARROW)
def test_the_runs_are_what_the_oracle_gives_directly(format):
    bits = np.random.default_rng(0).integers(0, 2**32, 20_000)
    for case in sweep.cases([format]):
        starts, codes = sweep.runs(case)
        assert (np.array(codes)[np.searchsorted(starts, bits, "right") - 1] == case.expected(bits)).all()


@only("cpu", "cpu-torch")
@pytest.mark.parametrize("place", range(10))
@pytest.mark.parametrize("step", [1, 255])
def test_the_sweep_finds_one_wrong_code(backend, place, step):
    codes, reference = backend.put(np.repeat(np.uint8([5, 6, 7]), [4, 1, 5])), ([0, 104, 105, 110], [5, 6, 7, 8])
    sweep.compare(codes, 100, *reference)
    codes[place : place + 1] += step
    with pytest.raises(AssertionError, match=f"input {100 + place:#010x} gave"):
        sweep.compare(codes, 100, *reference)


@pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not installed")
def test_cudas_headers():
    headers.prove(HOST)


def test_the_hard_quotients_are_all_that_a_search_finds():
    def is_hard(a, b):
        quotient = Fraction(a * 2 ** (7 if a >= b else 8), b)
        return abs(quotient % 1 - Fraction(1, 2)) * 2 * b <= division.NEAR

    found = set(zip(*division.hard_pairs(np.arange(128, 256), precision=8).tolist(), strict=True))
    assert found == {(a, b) for a in range(128, 256) for b in range(128, 256) if is_hard(a, b)}


def test_division_by_some_divisors():
    divisors = np.concatenate([np.arange(2**23, 2**24, 1021), np.arange(2**24 - 2000, 2**24)])
    assert division.check(divisors) > len(divisors)


def test_the_hard_quotients_expose_a_missing_correction():
    a, b = division.hard_pairs(np.arange(2**23, 2**24, 1021)).astype(np.float32)
    assert (a * (1 / b) != a / b).mean() > 0.4


@needs_mprotect
@only("cpu-haswell")
def test_no_byte_after_a_buffer_is_touched(backend):
    # Without masked accesses a tail is copied by its length. A stray access ends the process, so this is another one.
    script = """if True:
        from proofs import fences, workload
        from tests.api.harness import HOST

        with fences.fencing(HOST, at_end=True):
            for columns in (3, 65, 131):
                workload.elements(HOST, (3, columns))
                workload.blocks(HOST, (3, columns), ("mxfp6_e3m2", "fp8_tensor"))
    """
    run(sys.executable, "-c", script)


@needs_mprotect
def test_the_byte_after_a_fenced_result_is_fatal():
    script = """if True:
        import ctypes, resource, sys
        sys.path.insert(0, "src")
        from proofs import fences
        from tests.api.harness import HOST

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with fences.fencing(HOST, at_end=True):
            codes = HOST.run("encode", [1, 2, 3, 4, 5], "e4m3")
        print(ctypes.string_at(codes.ctypes.data, 5).hex(), flush=True)
        ctypes.string_at(codes.ctypes.data + 5, 1)
    """
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert done.stdout.strip() == "384044484a" and -done.returncode in (signal.SIGSEGV, signal.SIGBUS)


def test_the_check_of_large_arrays_on_a_small_one():
    large.prove(HOST, power=21)


@pytest.mark.parametrize("name", mutations.MUTATIONS)
def test_each_mutation_still_applies(name):
    mutations.MUTATIONS[name].applied(ROOT)


def test_the_oldest_allowed_versions_are_those_that_passed():
    passed = json.loads(versions.RESULTS.read_text())["oldest"]
    untried = {
        name: least
        for name, least in versions.least_allowed().items()
        if name not in passed or Version(passed[name]) != Version(least)
    }
    assert not untried, "run: python -m proofs versions --only oldest"
