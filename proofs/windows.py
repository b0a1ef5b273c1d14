"""Windows' own Python and wheels, under Wine. The kernels get Windows' calling convention and its build of LLVM."""

import sys
import tempfile
from pathlib import Path

from proofs.commands import ROOT, TEST_TOOLS, run
from proofs.versions import requirements

PYTHON_VERSION = "3.12"
_DESCRIBE = """
import sys
import llvmlite.binding
assert sys.platform == "win32", sys.platform
print("Python", sys.version.split()[0], "for", llvmlite.binding.get_process_triple())
"""


def install_python(folder):
    """Put conda-forge's Python for Windows, and the wheels for it, into a folder."""
    create = "micromamba", "create", "--quiet", "--yes", "--platform=win-64", "--channel=conda-forge"
    run(*create, f"--prefix={folder}", f"python={PYTHON_VERSION}")
    # `platform` asks this module about the system, which fails under Wine. Without it, it asks in another way.
    (folder / "DLLs/_wmi.pyd").unlink()
    pip = sys.executable, "-m", "pip", "install", "--quiet", "--only-binary=:all:", "--no-compile"
    wheels = "--platform=win_amd64", f"--python-version={PYTHON_VERSION}", f"--target={folder / 'Lib/site-packages'}"
    # pytest needs colorama on Windows, but pip chooses dependencies for the system that it runs on.
    run(*pip, *wheels, *requirements("newest"), *TEST_TOOLS, "colorama")
    return folder / "python.exe"


def prove():
    """The workload in Windows' Python, under Wine. Needs wine, micromamba and x86-64 with AVX2."""
    with tempfile.TemporaryDirectory() as folder:
        python = install_python(Path(folder, "python"))
        environment = {
            "WINEPREFIX": str(Path(folder, "wine")),
            "WINEDEBUG": "-all",
            # Microsoft's C runtime, which comes with this Python, before Wine's own.
            "WINEDLLOVERRIDES": "ucrtbase=n,b",
            # Wine shows the whole file system as drive Z.
            "PYTHONPATH": f"Z:{ROOT / 'src'}",
        }

        def wine(*command):
            # Python cannot start under Wine with every kind of standard stream, so it is given pipes.
            run("bash", "-c", 'set -o pipefail; wine "$@" </dev/null 2>&1 | cat', "bash", *command, **environment)

        try:
            wine("winecfg", "-v", "win10")
            wine(python, "-c", _DESCRIBE)
            wine(python, "-m", "proofs", "workload", "cpu", "cpu-haswell", "cpu-nehalem")
        finally:
            # The server of this prefix writes to it for a few seconds after the last program ends.
            run("wineserver", "--wait", **environment)
