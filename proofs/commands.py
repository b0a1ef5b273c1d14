"""Running other programs, and the suite under other interpreters."""

import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).parent.parent
TEST_TOOLS = ("pytest", "hypothesis")


def run(*command, root=ROOT, **environment):
    """Run a command in a checkout, with its source first on Python's path."""
    environment = os.environ | {"PYTHONPATH": str(root / "src")} | environment
    subprocess.run(list(map(str, command)), cwd=root, env=environment, check=True)


def pytest(*arguments):
    """The arguments with which an interpreter runs tests."""
    return "-m", "pytest", "-q", "-rfE", "--tb=short", "-p", "no:cacheprovider", *arguments
