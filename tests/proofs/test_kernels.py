"""The diff of generated kernels passes what changes nothing, and stops at what does."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from proofs.commands import ROOT
from proofs.kernels import comparing, printing
from proofs.mutations import MUTATIONS

CASE = "encode-bfloat16-stochastic"


@pytest.fixture
def repository(tmp_path):
    for part in ("src", "proofs", "tests"):
        shutil.copytree(ROOT / part, tmp_path / part, ignore=shutil.ignore_patterns("__pycache__"))
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], ["commit", "--message=before"]):
        subprocess.run([*git, *command], cwd=tmp_path, check=True, capture_output=True)
    return tmp_path


def diff_against_head(repository):
    options = ["--against=HEAD", f"--case={CASE}", "--target=avx2", "--target=webgpu"]
    environment = os.environ | {"PYTHONPATH": str(repository / "src")}
    command = [sys.executable, "-m", "proofs", "kernels", *options]
    return subprocess.run(command, cwd=repository, env=environment, capture_output=True, text=True)


def test_a_changed_constant_is_shown_and_fails(repository):
    unchanged = diff_against_head(repository)
    assert (unchanged.returncode, unchanged.stdout) == (0, "avx2: 2 same\nwebgpu: 2 same\n"), unchanged.stderr
    path, broken = MUTATIONS["rounding: a constant of the random bits"].applied(repository)
    path.write_text(broken)
    changed = diff_against_head(repository)
    assert changed.returncode == 1
    assert f"+++ new/avx2/{CASE}.1.source" in changed.stdout and "0x735a2d95u" in changed.stdout


@pytest.mark.parametrize("target", ["avx2", "neon", "sm_90"])
def test_a_new_name_is_the_same_machine_code(target, tmp_path):
    if target == "sm_90":
        pytest.importorskip("cuda.bindings.nvrtc")
    printing.write(tmp_path, [target], CASE)
    key = (target, f"{CASE}.1.source")
    source = printing.read(tmp_path)[key]
    renamed = re.sub(r"(?<![.\w])v(\d+)", r"renamed\1", source)
    assert comparing.verdict(key, source, renamed) == comparing.SAME_MACHINE_CODE
    other_constant = source.replace("0x735a2d97", "0x735a2d95").replace(str(0x735A2D97), str(0x735A2D95))
    assert comparing.verdict(key, source, other_constant) == comparing.CHANGED
