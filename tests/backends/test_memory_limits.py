"""Under `ulimit -v` or `ulimit -d`, the CPU back end uses fewer threads, or names the limit."""

import sys
import textwrap

import pytest

from tests.api.test_process import run_script

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux says how much of a limit is in use")

PRELUDE = """
    import mmap, os, resource
    import numpy as np
    import narrowcast as nc
    from narrowcast import encode, quantize

    def leave(megabytes, limit=resource.RLIMIT_AS, field="VmSize"):
        used = next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith(field)) * 1024
        resource.setrlimit(limit, (used + megabytes * 2**20, resource.getrlimit(limit)[1]))
"""


def run_limited(script):
    return run_script(textwrap.dedent(PRELUDE) + textwrap.dedent(script), OPENBLAS_NUM_THREADS="1")


@pytest.mark.parametrize("limit", ['resource.RLIMIT_AS, "VmSize"', 'resource.RLIMIT_DATA, "VmData"'])
def test_threads_leave_room_for_arrays_and_kernels(limit):
    script = f"""
        leave(700, {limit})
        before = len(os.listdir("/proc/self/task"))
        nc.set_num_threads(256)
        x = np.ones(2**24, np.float32)
        assert (encode(x, "e4m3") == 0x38).all()
        others = np.empty(200 * 2**20, np.uint8)
        assert (quantize(x, "mxfp4").data == 0x66).all()
        print(len(os.listdir("/proc/self/task")) - before)
    """
    assert 1 <= int(run_limited(script)) < 16


def test_without_a_limit_every_thread_starts():
    script = """
        if any(resource.getrlimit(kind)[0] != -1 for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)):
            raise SystemExit(print("limited"))
        before = len(os.listdir("/proc/self/task"))
        nc.set_num_threads(16)
        encode(np.ones(2**22, np.float32), "e4m3")
        print(len(os.listdir("/proc/self/task")) - before)
    """
    if (output := run_limited(script)) == "limited":
        pytest.skip("the tests themselves run under a memory limit")
    assert output == "15"


@pytest.mark.parametrize(
    ("first", "megabytes", "purpose"), [("", 50, "load LLVM"), ("encode([1.0], 'e4m3')", 3, "compile a kernel")]
)
def test_too_little_room_for_llvm_is_named(first, megabytes, purpose):
    script = f"""
        {first}
        leave({megabytes})
        try:
            quantize(np.ones(64), "nvfp4", rule="best")
        except nc.BackendError as error:
            print(error)
        leave(500)
        print(encode([1.0], "e5m2"))
    """
    message, codes = run_limited(script).splitlines()
    assert purpose in message and "ulimit -v" in message
    assert codes == "[60]"
