"""A pytest plugin that fails every skip whose reason is not listed here. CI loads it: `pytest -p tests.allowed_skips`.

List only what a CI machine may lack: it runs Linux on x86-64 or AArch64, with no GPU, as root or not.
A missing package, compiler, driver or download is not listed, because CI can install or fetch it.
"""

import re

import pytest

ALLOWED = (
    # There is no NVIDIA GPU. CuPy is of no use without one, so it is not among the test tools.
    "torch finds no CUDA device",
    "JAX finds no GPU",
    "CuPy finds no CUDA device",
    "CuPy is not installed",
    "torch multiplies by tiles only on a GPU",
    # The processor may be AArch64.
    "this is not an x86 processor",
    "needs Linux on x86",
    r"this processor has no (avx2|sse4\.2)",
    # CI may not be root, and a container may forbid mounts even to root.
    "only root can give a file away",
    "this user cannot mount folders in a namespace of its own",
    # Some Vulkan drivers bind more arrays than a test can pass.
    "this device has no limit within reach",
    # torch has no dtype for some formats, such as FP6, on any machine.
    r"the arrays of cpu-torch cannot hold \w+",
)


def _fail_unless_allowed(report):
    if not report.skipped:
        return report
    if hasattr(report, "wasxfail"):
        # pytest reports an expected failure as a skip, and ignores a failed report that has this attribute.
        reason = f"expected to fail: {report.wasxfail}"
        del report.wasxfail
    else:
        _, _, message = report.longrepr
        reason = message.removeprefix("Skipped: ")
    if not any(re.fullmatch(pattern, reason) for pattern in ALLOWED):
        report.outcome = "failed"
        report.longrepr = f"skipped for a reason that tests/allowed_skips.py does not list: {reason}"
    return report


def pytest_report_header():
    return "skips: only those that tests/allowed_skips.py lists"


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    """A test or a fixture skips. `tryfirst` makes this the outermost wrapper, so it sees the finished report."""
    return _fail_unless_allowed((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    """A whole module or folder skips as it is imported."""
    return _fail_unless_allowed((yield))
