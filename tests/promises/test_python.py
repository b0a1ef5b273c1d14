"""Names, signatures, attributes and environment variables."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import narrowcast as nc
from tests.promises import RELEASES, each_release, lost, python_interface, recorded


def run_python(script, *arguments, **environment):
    """What a script prints in a new process, where nothing has been imported or registered yet."""
    environment = os.environ | {"PYTHONPATH": str(Path(nc.__file__).parents[1])} | environment
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def test_the_releases_are_there():
    assert {"0.1.0", "0.2.0"} <= {folder.name for folder in RELEASES.iterdir()}


def test_only_additions_are_not_losses():
    old = {"names": ["a"], "f": {"x": "positional 0"}}
    assert lost(old, {"names": ["b", "a"], "f": {"x": "positional 0", "y": "keyword"}, "g": {}}) == []
    assert lost(old, {"names": ["a"]}) == ["/f is gone"]
    assert lost(old, {"names": ["b"], "f": {"x": "positional 1"}}) == [
        "/f/x was 'positional 0', and is 'positional 1'",
        "/names no longer has 'a'",
    ]


@each_release
def test_names_signatures_attributes_formats_and_schemes(release):
    assert lost(recorded(release, "python"), python_interface.describe()) == []


@each_release
def test_every_new_parameter_is_optional(release):
    signatures = python_interface.signatures()
    for function, old in recorded(release, "python")["signatures"].items():
        for name, kind in signatures[function].items():
            assert name in old or "default" in kind or "variadic" in kind, f"{function} now needs {name}"


@each_release
def test_each_name_of_a_format_means_the_same(release):
    names = recorded(release, "format names")
    assert {name: nc.get_format(name).name for name in names} == names
    assert {name: nc.get_format(name.upper()).name for name in names} == names


@each_release
def test_each_environment_variable_has_a_test_here(release):
    assert set(recorded(release, "environment")) <= {"OMP_NUM_THREADS", "NARROWCAST_CPU", "NARROWCAST_NATIVE"}


def test_omp_num_threads():
    assert run_python("import narrowcast; print(narrowcast.get_num_threads())", OMP_NUM_THREADS="7,2") == "7"


def test_narrowcast_cpu():
    script = """if True:
        import narrowcast as nc
        try:
            nc.encode([1.0], "e4m3")
        except nc.BackendError as error:
            print(error)
    """
    assert "abacus" in run_python(script, NARROWCAST_CPU="abacus")


@pytest.mark.parametrize(("value", "is_native"), [("0", False), ("1", True)])
def test_narrowcast_native(value, is_native):
    # The results are the same either way, so look for LLVM's float16 conversion in the generated code.
    script = """if True:
        import numpy as np
        import narrowcast as nc
        print(nc.kernel(lambda x: x.to("float32")).source(np.zeros(64, np.float16)))
    """
    assert ("fpext" in run_python(script, NARROWCAST_NATIVE=value)) == is_native
