"""The `narrowcast` command. Each subcommand imports what it needs when it runs, to keep start-up short."""

import errno
import os
import sys

import click

from narrowcast._cli.compare import compare
from narrowcast._cli.convert import convert
from narrowcast._cli.emit import emit
from narrowcast._cli.evaluate import evaluate
from narrowcast._cli.formats import formats
from narrowcast._cli.inspect import inspect
from narrowcast._cli.memory import tune_memory
from narrowcast._cli.output import complain, size_text
from narrowcast._errors import BackendError
from narrowcast._version import __version__

_LONGEST_MESSAGE = 2000

# What the dynamic loader and `threading` say when the address space is used up.
_MEMORY_MESSAGES = ("failed to map segment", "cannot map zero-fill pages", "can't start new thread")


@click.group(
    commands=[convert, inspect, compare, evaluate, formats, emit],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__, message="narrowcast %(version)s")
def app() -> None:
    """Convert checkpoints between wide floats and FP8, FP6, FP4, MX and NVFP4."""


def main(arguments: list[str] | None = None) -> None:
    tune_memory()
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if _address_space_limit():
        # When NumPy is imported, its BLAS reserves tens of megabytes for each core, and exits if it cannot.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    try:
        # Globs are for tensors' names, so they must not be matched against files, as click would on Windows.
        app(arguments, prog_name="narrowcast", windows_expand_args=False)
    except Exception as error:
        if (message := _message(error)) is None:
            raise
        if len(message) > _LONGEST_MESSAGE:
            message = f"{message[: _LONGEST_MESSAGE // 2]}...{message[-_LONGEST_MESSAGE // 2 :]}"
        complain(message)
        sys.exit(1)


def _message(error: Exception) -> str | None:
    """What to tell the user, or None for a fault of the program's own, which needs its traceback."""
    if isinstance(error, getattr(sys.modules.get("torch"), "OutOfMemoryError", ())):
        return "the GPU is out of memory: give --text and fewer --tokens, or set CUDA_VISIBLE_DEVICES= to use the CPU"
    if _is_out_of_memory(error):
        if limit := _address_space_limit():
            return f"out of memory: `ulimit -v` allows {size_text(limit)}; raise it, or use fewer threads"
        return "out of memory, or of threads: close other programs, or use fewer threads"
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return str(error) if isinstance(error, ValueError | BackendError | OSError) else None


def _is_out_of_memory(error: BaseException | None) -> bool:
    """Libraries that fail to load wrap the cause in errors of their own, so the whole chain is searched."""
    while error is not None:
        if isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno == errno.ENOMEM):
            return True
        is_from_system = isinstance(error, ImportError | OSError | RuntimeError)
        if is_from_system and any(message in str(error) for message in _MEMORY_MESSAGES):
            return True
        error = error.__context__
    return False


def _address_space_limit() -> int | None:
    if sys.platform == "win32":
        return None
    import resource

    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    return None if limit == resource.RLIM_INFINITY else limit
