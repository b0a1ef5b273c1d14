"""narrowcast convert."""

import logging
import re
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Executor
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from typing import Any

import click

from narrowcast._cli.convert_report import print_report
from narrowcast._cli.options import source_options
from narrowcast._cli.output import complain, print_json
from narrowcast._cli.stages import shown_stages
from narrowcast._errors import BackendError


class _OptionWithNames(click.Option):
    """Its help lists `{runtimes}` or `{layouts}`, whose tables are imported only when the help is shown."""

    def get_help_record(self, ctx: click.Context) -> tuple[str, str] | None:
        from narrowcast._checkpoint.layouts.table import WRITABLE
        from narrowcast._checkpoint.runtimes.table import RUNTIMES

        record = super().get_help_record(ctx)
        assert record
        usage, text = record
        return usage, text.format(runtimes=", ".join(RUNTIMES), layouts=", ".join(WRITABLE))


@click.command()
@click.argument("src")
@click.argument("dst")
@click.option(
    "--to",
    metavar="TARGET",
    required=True,
    help="A scheme (nvfp4, mxfp4, fp8_block, ...) or a format with no scales (bf16, e4m3, ...). "
    "`narrowcast formats` lists them. A .gguf file also takes llama.cpp's mixes (q4_k_m, q5_k_m, ...).",
)
@click.option(
    "--for",
    "runtime",
    metavar="RUNTIME",
    cls=_OptionWithNames,
    help="One of {runtimes}. Picks the layout, the activations and the layers that are not quantized, "
    "and refuses what that runtime would not load. With it, --to also takes fp8, fp4 and int4.",
)
@click.option(
    "--activations",
    metavar="none|dynamic",
    help="Whether the runtime quantizes activations too. Default: as --for needs, or as in the source.",
)
@click.option(
    "--layout",
    metavar="L",
    cls=_OptionWithNames,
    help="One of {layouts}. Default: the first that can hold the scheme.",
)
@click.option(
    "--rule",
    metavar="R",
    help="How scales are chosen: best, fit, amax, floor, ceil, even or rceil. Default: the best for the model.",
)
@click.option("--block", metavar="ROWSxCOLUMNS", help="Another block size for the scheme, such as 1x64.")
@click.option(
    "--skip", metavar="GLOB", multiple=True, help="Do not quantize or cast the tensors with such names. Repeatable."
)
@click.option("--only", metavar="GLOB", multiple=True, help="Convert just the tensors with such names. Repeatable.")
@click.option(
    "--set",
    "settings",
    metavar="GLOB=TARGET",
    multiple=True,
    help="Give the tensors with such names another scheme, a wide format, or `keep`. Repeatable; the last match wins.",
)
@click.option(
    "--calibrate",
    is_flag=True,
    help="Run the model on text, and choose the scales and codes that keep its outputs best. Needs torch.",
)
@click.option("--text", metavar="FILE", help="Calibrate on this UTF-8 text. Default: the model writes its own.")
@click.option("--tokens", metavar="N", type=int, help="How many tokens to calibrate on. Default: 32768.")
@click.option(
    "--bits",
    metavar="B",
    type=float,
    help="Calibrate, and give the layers that matter most wider schemes, up to an average of B bits a weight.",
)
@click.option("--imatrix", metavar="FILE", help="Weight the search for scales by llama.cpp's importance matrix.")
@source_options
@click.option("--threads", metavar="N", type=int, help="Threads for each shard. Default: all cores.")
@click.option("--dask", metavar="ADDRESS", help="Run the shards on the Dask cluster with this scheduler.")
@click.option("--dry-run", is_flag=True, help="Show the plan, and write nothing.")
@click.option("--overwrite", is_flag=True, help="Replace the checkpoint in DST once the new one is complete.")
@click.option("--json", is_flag=True, help="Print the report as JSON.")
def convert(
    src: str,
    dst: str,
    block: str | None,
    settings: tuple[str, ...],
    dask: str | None,
    dry_run: bool,
    json: bool,
    **options: Any,
) -> None:
    """Convert a checkpoint to another format, scheme or layout.

    SRC is a .safetensors or .gguf file, a model folder, a diffusers pipeline or a Hugging Face model id. DST is a
    folder, a .gguf file, or a .safetensors file if SRC is a file.
    """
    from narrowcast._checkpoint.convert import conversion

    sides = None if block is None else _parse_block(block)
    overrides, calibrates = _parse_settings(settings), options["calibrate"] or options["bits"]
    try:
        with ExitStack() as stack:
            stack.enter_context(shown_stages())
            report = conversion.convert(
                src,
                dst,
                block=sides,
                overrides=overrides,
                executor=stack.enter_context(_cluster(dask)) if dask is not None and not dry_run else None,
                dry_run=dry_run,
                progress=stack.enter_context(_progress_bar()) if sys.stderr.isatty() else None,
                **options,
            )
    except KeyboardInterrupt:
        complain(
            "run the same command again to reuse the finished shards" + (" and layers" if calibrates else ""),
            "interrupted",
        )
        raise SystemExit(130) from None
    if json:
        print_json(report)
    else:
        print_report(report, options["threads"])


def _parse_block(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(-?\d+)[xX](-?\d+)", text)):
        raise ValueError(f"--block must be ROWSxCOLUMNS, such as 1x64 or 128x128, not {text!r}")
    return int(match[1]), int(match[2])


def _parse_settings(settings: tuple[str, ...]) -> dict[str, str]:
    overrides: dict[str, str] = {}
    for setting in settings:
        glob, _, encoding = setting.rpartition("=")
        if not (glob and encoding):
            raise ValueError(f"--set must be GLOB=TARGET, such as '*.down_proj.weight=fp8_channel', not {setting!r}")
        # A glob that is given again counts from its last place.
        overrides.pop(glob, None)
        overrides[glob] = encoding
    return overrides


@contextmanager
def _cluster(address: str) -> Iterator[Executor]:
    try:
        from distributed import Client, KilledWorker
    except ImportError:
        raise BackendError("--dask needs Dask: pip install 'narrowcast[dask]'") from None
    with ExitStack() as stack:
        # Dask logs a traceback for each lost connection, beside raising the errors that are handled here.
        logging.disable(logging.ERROR)
        stack.callback(logging.disable, logging.NOTSET)
        client = stack.enter_context(Client(address, set_as_default=False))
        if not client.nthreads():
            complain(f"the cluster at {address} has no workers yet: waiting", "warning")

        def has_narrowcast() -> bool:
            # A local function, because it must travel whole to machines that cannot import this module.
            return find_spec("narrowcast") is not None

        machines = {address: client.run_on_scheduler(has_narrowcast), **client.run(has_narrowcast, on_error="ignore")}
        if lacking := [name for name, has in machines.items() if not has]:
            raise BackendError(f"narrowcast is not installed at {lacking[0]}: pip install 'narrowcast[dask]' there")
        try:
            yield client.get_executor(pure=False)
        except KilledWorker as error:
            raise BackendError(f"the workers at {address} kept dying on one shard: see their logs") from error
        except CancelledError as error:
            raise BackendError(f"lost the cluster at {address}: run again to reuse the finished shards") from error


@contextmanager
def _progress_bar() -> Iterator[Callable[[float, float], None]]:
    from rich import progress
    from rich.console import Console

    bar = progress.Progress(
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        progress.TextColumn("left"),
        console=Console(stderr=True),
        transient=True,
        # Shards on a cluster finish minutes apart, and the estimate needs two of them.
        speed_estimate_period=3600,
    )

    def advance(done: float, total: float) -> None:
        # The first call comes before any thread starts, and after the download, which has a bar of its own.
        if not bar.task_ids:
            # It counts the shards that are reused, which must not be taken for speed.
            bar.add_task("", total=total, completed=int(done))
            bar.start()
        else:
            bar.advance(bar.task_ids[0], done)

    try:
        yield advance
    finally:
        bar.stop()
