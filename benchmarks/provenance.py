"""What a file of results says about where it came from."""

import datetime
import os
import platform
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import torch

_PACKAGES = (
    "numpy",
    "llvmlite",
    "ml_dtypes",
    "torch",
    "triton",
    "torchao",
    "numkong",
    "compressed-tensors",
    "comfy-kitchen",
)
_SETTINGS = ("MALLOC_", "GLIBC_TUNABLES", "NARROWCAST_", "OMP_", "OPENBLAS_")


def _read(path):
    return Path(path).read_text().strip() if Path(path).exists() else ""


def _processor():
    first_core = _read("/proc/cpuinfo").partition("\n\n")[0]
    fields = dict(map(str.strip, line.split(":", 1)) for line in first_core.splitlines())
    named = {key: fields[key] for key in ("model name", "cpu family", "model", "cache size") if key in fields}
    return {"architecture": platform.machine(), "logical cores": os.cpu_count(), **named}


def _versions(packages):
    versions = {"python": platform.python_version(), "cuda": torch.version.cuda, "libc": " ".join(platform.libc_ver())}
    for package in packages:
        try:
            versions[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            versions[package] = None
    return versions


def provenance(commit, packages=_PACKAGES):
    describe = ["git", "describe", "--always", "--dirty"]
    return {
        "commit": commit or subprocess.check_output(describe, cwd=Path(__file__).parent, text=True).strip(),
        "date": datetime.date.today().isoformat(),
        # Where a file lay means nothing on another machine.
        "arguments": [Path(argument).name if os.path.isabs(argument) else argument for argument in sys.argv[1:]],
        "processor": _processor(),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "huge pages": _read("/sys/kernel/mm/transparent_hugepage/enabled"),
        "environment": {name: value for name, value in os.environ.items() if name.startswith(_SETTINGS)},
        "versions": _versions(packages),
    }
