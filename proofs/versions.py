"""The library, without torch, beside the oldest and the newest releases that the package allows."""

import json
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from proofs.commands import ROOT, TEST_TOOLS, pytest, run

RESULTS = ROOT / "proofs/results/versions.json"
"""For each age, the versions that were installed when it last passed."""

_TESTS = (
    "tests/test_formats.py",
    *(f"tests/api/test_{name}.py" for name in ("known_values", "arrays", "errors", "user_kernels")),
    "tests/checkpoint/test_hub.py",
    "tests/checkpoint/test_publishing.py",
    "tests/cli/test_commands.py",
    "tests/promises",
)
_PRINT_VERSIONS = """
import json, platform, sys
from importlib.metadata import version
print(json.dumps({"python": platform.python_version(), **{name: version(name) for name in sys.argv[1:]}}))
"""


def least_allowed():
    """Each dependency of the package, and the oldest version that pyproject.toml allows."""
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    return dict(line.split(">=") for line in declared)


def requirements(age):
    relation = "==" if age == "oldest" else ">="
    return [f"{name}{relation}{version}" for name, version in least_allowed().items()]


def _record(age, interpreter):
    installed = json.loads(subprocess.check_output([interpreter, "-c", _PRINT_VERSIONS, *least_allowed()]))
    results = json.loads(RESULTS.read_text()) | {age: installed}
    RESULTS.write_text(json.dumps(results, indent=1) + "\n")
    print(f"{age}: passed with {installed}")


def prove(ages=None, python=None):
    """The workload and part of the suite, with the oldest and the newest allowed version of every dependency."""
    for age in ages or ("oldest", "newest"):
        with tempfile.TemporaryDirectory() as folder:
            run(python or sys.executable, "-m", "venv", folder)
            interpreter = Path(folder, "bin", "python")
            # Only these must be wheels. The oldest PyYAML has none for our Pythons, and builds in seconds.
            install = "-m", "pip", "install", "--quiet", "--only-binary=llvmlite,numpy,ml_dtypes"
            run(interpreter, *install, *requirements(age), *TEST_TOOLS, "safetensors")
            run(interpreter, "-m", "proofs", "workload", "cpu")
            run(interpreter, *pytest(*_TESTS))
            _record(age, interpreter)
