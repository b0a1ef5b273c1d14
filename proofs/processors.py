"""Other processors, under qemu-user. The whole interpreter is emulated, so the library finds the processor, compiles
and starts its threads as it would on the real one, and an instruction that the processor lacks is fatal.
"""

import sys
import tempfile
from pathlib import Path

from proofs.commands import TEST_TOOLS, run
from proofs.versions import requirements

PROCESSORS = {"aarch64": "cortex-a72", "sse4.2": "Nehalem", "avx2": "Haswell-noTSX"}
_DESCRIBE = """
from narrowcast._backends.device import HOST
from narrowcast._backends.selection import select_backend
processor = select_backend("cpu", HOST).processor
print(processor.triple, processor.name, "with the byte shuffle", processor.byte_shuffle.intrinsic)
"""


def arm_system(folder):
    """Unpack Debian's Python for arm64, and the wheels for it, into a folder. Nothing is installed."""
    apt, root = folder / "apt", folder / "root"
    for part in ("lists/partial", "archives/partial"):
        (apt / part).mkdir(parents=True)
    (apt / "status").touch()
    settings = {
        "APT::Architecture": "arm64",
        "APT::Architectures": "arm64",
        "Dir::State": apt,
        "Dir::State::status": apt / "status",
        "Dir::Cache": apt,
        "APT::Sandbox::User": "root",
    }
    apt_get = "apt-get", "-qq", *(f"-o{name}={value}" for name, value in settings.items())
    run(*apt_get, "update")
    run(*apt_get, "install", "--download-only", "--no-install-recommends", "python3", "libstdc++6")
    for package in apt.glob("archives/*.deb"):
        run("dpkg-deb", "--extract", package, root)
    version = (root / "usr/bin/python3").resolve().name.removeprefix("python")
    platforms = (f"--platform=manylinux{name}_aarch64" for name in ("2014", "_2_27", "_2_28", "_2_34"))
    target = root / "usr/lib/python3/dist-packages"
    pip = sys.executable, "-m", "pip", "install", "--quiet", "--only-binary=:all:", f"--python-version={version}"
    run(*pip, *platforms, f"--target={target}", *requirements("newest"), *TEST_TOOLS)
    return root


def interpreter(name, folder):
    if name != "aarch64":
        return "qemu-x86_64", "-cpu", PROCESSORS[name], sys.executable
    root = arm_system(folder)
    return "qemu-aarch64", "-cpu", PROCESSORS[name], "-L", root, root / "usr/bin/python3"


def prove(names=None):
    """The CPU kernels on emulated AArch64, SSE4.2 and AVX2 processors. Needs qemu-user, and for AArch64, Debian."""
    for name in names or PROCESSORS:
        with tempfile.TemporaryDirectory() as folder:
            python = interpreter(name, Path(folder))
            run(*python, "-c", _DESCRIBE)
            # The oracle needs NumPy's argsort, whose AVX2 form sorts wrongly under qemu 7.2.
            disabled = "X86_V3 AVX2" if name == "avx2" else ""
            run(*python, "-m", "proofs", "workload", "cpu", NPY_DISABLE_CPU_FEATURES=disabled)
