"""Compare the kernels of two commits."""

import difflib
import shutil
import subprocess
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from proofs.commands import ROOT, run
from proofs.kernels.targets import TARGETS

SAME, SAME_MACHINE_CODE, CHANGED, ADDED, REMOVED = "same", "same machine code", "changed", "added", "removed"


def write_from_commit(commit, checkout, options):
    """Run that commit's own copy of this command, since printing a kernel takes private names, which may move."""
    archive = checkout.with_suffix(".tar")
    subprocess.run(["git", "archive", "--output", archive, "--end-of-options", commit], cwd=ROOT, check=True)
    shutil.unpack_archive(archive, checkout, filter="data")
    if not (checkout / "proofs/kernels").is_dir():
        sys.exit(f"{commit} is older than this command, and cannot print its kernels")
    run(sys.executable, "-m", "proofs", "kernels", *options, root=checkout)


def verdict(key, old, new):
    """`key` is a target and a file's name. A text is None if its commit does not have it."""
    target, name = key
    if old is None or new is None:
        return ADDED if old is None else REMOVED
    if old == new:
        return SAME
    machine_code = TARGETS[target].machine_code if target in TARGETS else None
    if machine_code and name.endswith(".source") and machine_code(old) == machine_code(new):
        return SAME_MACHINE_CODE
    return CHANGED


def report(old, new):
    """Print the differences that matter, then a count for each target. True if none was changed or removed."""
    keys = sorted(old.keys() | new.keys())
    with ProcessPoolExecutor() as pool:
        verdicts = list(pool.map(verdict, keys, map(old.get, keys), map(new.get, keys), chunksize=16))
    counts = {target: Counter() for target, _ in keys}
    for key, found in zip(keys, verdicts, strict=True):
        counts[key[0]][found] += 1
        path = "/".join(key)
        if found == CHANGED:
            lines = (texts[key].splitlines(keepends=True) for texts in (old, new))
            sys.stdout.writelines(difflib.unified_diff(*lines, f"old/{path}", f"new/{path}"))
        elif found in (ADDED, REMOVED):
            print(f"{found}: {path}")
    for target, count in counts.items():
        print(f"{target}: " + ", ".join(f"{number} {found}" for found, number in count.most_common()))
    return not {CHANGED, REMOVED} & set(verdicts)
