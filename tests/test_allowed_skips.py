"""CI fails on a skip that is not listed, and a developer's run does not."""

import os
import subprocess
import sys

import pytest

from proofs.commands import ROOT

AS_IN_CI = ("-p", "tests.allowed_skips")
WAYS_TO_SKIP = {
    # the file, and its text
    "call": ("test_call.py", "def test(): pytest.skip(REASON)"),
    "mark": ("test_mark.py", "@pytest.mark.skipif(True, reason=REASON)\ndef test(): pass"),
    "fixture": ("test_fixture.py", "@pytest.fixture\ndef tool(): pytest.skip(REASON)\ndef test(tool): pass"),
    "module": ("test_module.py", "pytest.importorskip('no_such_package', reason=REASON)"),
    "folder": ("folder/conftest.py", "pytest.importorskip('no_such_package', reason=REASON)"),
}


def run_pytest(folder, *arguments, **environment):
    """The exit status and the output. Other plugins are left out, since some take seconds to import."""
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *arguments]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"} | environment
    finished = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    return finished.returncode, finished.stdout


def write_suite(folder, reason, files):
    (folder / "folder").mkdir()
    for name, text in (*files, ("test_passes.py", "def test(): pass")):
        (folder / name).write_text(f"import pytest\nREASON = {reason!r}\n{text}\n")


@pytest.fixture(params=["one process", "xdist"])
def processes(request):
    if request.param == "one process":
        return ()
    pytest.importorskip("xdist")
    return "-p", "xdist.plugin", "--numprocesses", "1"


@pytest.mark.parametrize("way", WAYS_TO_SKIP)
def test_an_unlisted_skip_fails(way, processes, tmp_path):
    write_suite(tmp_path, "cannot fetch a model", [WAYS_TO_SKIP[way]])
    status, output = run_pytest(tmp_path, *AS_IN_CI, *processes)
    assert status != 0
    assert "does not list: cannot fetch a model" in output


def test_a_listed_skip_passes(processes, tmp_path):
    write_suite(tmp_path, "torch finds no CUDA device", WAYS_TO_SKIP.values())
    status, output = run_pytest(tmp_path, *AS_IN_CI, *processes)
    assert status == 0
    assert "1 passed, 5 skipped" in output


def test_an_expected_failure_fails(tmp_path):
    write_suite(tmp_path, "broken", [("test_it.py", "@pytest.mark.xfail(reason=REASON)\ndef test(): 1 / 0")])
    status, output = run_pytest(tmp_path, *AS_IN_CI)
    assert status == 1
    assert "does not list: expected to fail: broken" in output


@pytest.mark.parametrize(("options", "status", "count"), [((), 0, "1 skipped"), (AS_IN_CI, 1, "1 failed")])
def test_a_missing_compiler_fails_only_in_ci(options, status, count, tmp_path):
    test = "tests/export/test_host.py::test_the_vendors_types_work_on_the_host"
    found_status, output = run_pytest(ROOT, test, *options, PATH=str(tmp_path))
    assert found_status == status
    assert count in output and "nvcc is not installed" in output
