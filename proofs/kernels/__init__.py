"""The safety net for a change to the compiler: what it generates, before and after."""

import sys
import tempfile
from pathlib import Path

from proofs.kernels import comparing, printing
from proofs.kernels.printing import NAMES


def prove(targets=None, pattern="", against=None, into=None):
    """Print the generated source of a broad set of kernels for every target, or diff it against another commit."""
    targets = list(dict.fromkeys(targets or NAMES))
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(into or Path(temporary, "new")).resolve()
        if against:
            old_folder = Path(temporary, "old")
            selection = [f"--target={target}" for target in targets] + [f"--case={pattern}"]
            comparing.write_from_commit(against, Path(temporary, "checkout"), [*selection, f"--into={old_folder}"])
        printing.write(folder, targets, pattern)
        texts = printing.read(folder)
        if not texts:
            sys.exit(f"no case has {pattern!r} in its name")
        if against:
            if not comparing.report(printing.read(old_folder), texts):
                sys.exit(1)
        elif not into:
            for (target, name), text in texts.items():
                print(f"==== {target}/{name}\n{text}")
