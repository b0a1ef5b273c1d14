"""Break a copy of the source on purpose, and see the suite notice."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from proofs.commands import ROOT, pytest


class Mutation(NamedTuple):
    file: str
    right: str
    wrong: str
    tests: str
    """Where in tests/api to look. The whole suite would take minutes to get there."""

    def applied(self, root):
        """The file's path and its broken text."""
        path = root / "src/narrowcast" / self.file
        text = path.read_text()
        assert text.count(self.right) == 1, f"{self.right!r} must stand once in {self.file}"
        return path, text.replace(self.right, self.wrong)


MUTATIONS = {
    "rounding: ties go away from zero": Mutation(
        "_codecs/rounding.py", "(unit >> 1) - 1 + (", "(unit >> 1) + (", "test_elements.py::test_encode"
    ),
    "rounding: no sticky bit from float64": Mutation(
        "_codecs/rounding.py", "half).minimum(1)", "half).minimum(0)", "test_elements.py::test_encode"
    ),
    "rounding: the integers' large addend": Mutation(
        "_codecs/integers.py", "3 * 2**22", "2 * 2**22", "test_elements.py::test_encode_defaults"
    ),
    "rounding: a constant of the random bits": Mutation(
        "_codecs/noise.py", "0x735A2D97", "0x735A2D95", "test_stochastic.py"
    ),
    "lanes: two interleaved nibbles swap": Mutation(
        "_codecs/packing.py", "6, 1, 3, 5, 7)", "6, 1, 5, 3, 7)", "test_known_values.py::test_byte_layouts"
    ),
    "lanes: msb bytes in lsb order": Mutation(
        "_codecs/packing.py", "kept[::-1] if", "kept if", "test_known_values.py::test_byte_layouts"
    ),
    "scales: ceil also raises a power of two": Mutation(
        "_codecs/scales.py", "carry = _MANTISSA\n", "carry = _MANTISSA + 1\n", "test_blocks.py::test_named_schemes"
    ),
    "scales: even's threshold is a bit off": Mutation(
        "_codecs/scales.py", "(22 - element", "(21 - element", "test_blocks.py::test_named_schemes"
    ),
    "rounding: a threshold ignores the float32 quotient": Mutation(
        "_codecs/thresholds.py", "[1] - 25)", "[1] - 40)", "test_quick_forms.py"
    ),
    "rounding: a subnormal product is rounded twice": Mutation(
        "_codecs/subnormals.py",
        "magnitudes.multiply_add(lifted_factors, least_normal)",
        "(products + least_normal)",
        "test_quick_forms.py",
    ),
    "scales: best drops NVFP4's last candidate": Mutation(
        "_codecs/scales.py", "E4M3: (2, 6)}", "E4M3: (2, 5)}", "test_blocks.py::test_named_schemes"
    ),
}
# Haswell stays in: an AMD host never takes the way round subnormals by itself.
_HOST_AND_HASWELL = "not (webgpu or cuda or torch or nehalem or portable or model)"


def _suite(root, *selection):
    environment = os.environ | {"PYTHONPATH": str(root / "src"), "PYTHONDONTWRITEBYTECODE": "1"}
    command = sys.executable, *pytest("--exitfirst", *selection)
    return subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)


def first_failure(mutation):
    """The first test that fails with the mutation. It must pass without it."""
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        for part in ("src", "tests"):
            shutil.copytree(ROOT / part, root / part, ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copy(ROOT / "pyproject.toml", root)
        path, broken = mutation.applied(root)
        whole = path.read_text()
        path.write_text(broken)
        output = _suite(root, f"tests/api/{mutation.tests}", "-k", _HOST_AND_HASWELL).stdout
        failed = re.search(r"^FAILED (\S+)", output, re.MULTILINE)
        assert failed, f"no test noticed {mutation}:\n{output[-2000:]}"
        path.write_text(whole)
        control = _suite(root, failed[1])
        assert control.returncode == 0, f"{failed[1]} fails without the mutation too:\n{control.stdout[-2000:]}"
        return failed[1]


def prove():
    """Wrong rounding constants, lane orders and scale rules, each made in a copy of the source, fail the suite."""
    for name, mutation in MUTATIONS.items():
        print(f"{name}: caught by {first_failure(mutation)}", flush=True)
