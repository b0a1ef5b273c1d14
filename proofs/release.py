"""The record of a release, which tests/promises holds all later code to."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from proofs.commands import ROOT, run
from tests.promises import RELEASES


def _git(*arguments):
    return subprocess.run(["git", *arguments], cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def prove(commit):
    """Run a release's own code, and record its interface and the files that it writes in tests/promises/releases."""
    commit = _git("rev-parse", "--verify", "--end-of-options", f"{commit}^{{commit}}")
    with tempfile.TemporaryDirectory() as folder:
        archive, source = Path(folder, "release.tar"), Path(folder, "src")
        _git("archive", "--output", archive, commit, "src")
        shutil.unpack_archive(archive, folder, filter="data")
        run(sys.executable, "-m", "tests.promises.recording", RELEASES, commit, source, PYTHONPATH=str(source))
