"""Running a conversion from start to end."""

import json
import shutil
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Executor, as_completed
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from narrowcast import _hooks
from narrowcast._checkpoint.containers.base import Container
from narrowcast._checkpoint.containers.gguf import GGUF
from narrowcast._checkpoint.containers.table import container_by_suffix
from narrowcast._checkpoint.convert.calibration_options import parse_calibration
from narrowcast._checkpoint.convert.gguf_job import plan_gguf_job
from narrowcast._checkpoint.convert.importance import with_importance
from narrowcast._checkpoint.convert.job import Job, plan_job
from narrowcast._checkpoint.convert.report import WriteResult, make_report
from narrowcast._checkpoint.convert.request import Request, parse_request
from narrowcast._checkpoint.convert.shard import Task, TaskResult
from narrowcast._checkpoint.destination.checks import check_apart, destination_path
from narrowcast._checkpoint.destination.staging import Staging
from narrowcast._checkpoint.disk.stamps import check_unchanged
from narrowcast._checkpoint.disk.user_input import PathLike, checked_path
from narrowcast._checkpoint.sources.diffusers_pipeline import Pipeline
from narrowcast._checkpoint.sources.opening import open_model
from narrowcast._checkpoint.sources.side_files import CARD_FILE
from narrowcast._checkpoint.sources.source import Source
from narrowcast._checkpoint.tensors.difference import Difference
from narrowcast._errors import CheckpointError
from narrowcast._spec.formats import FormatLike
from narrowcast._spec.numbers import checked_integer
from narrowcast._spec.schemes import Scheme


def convert(
    src: PathLike,
    dst: PathLike,
    *,
    to: Scheme | FormatLike,
    runtime: str | None = None,
    activations: str | None = None,
    layout: str | None = None,
    rule: str | None = None,
    block: tuple[int, int] | None = None,
    skip: str | Iterable[str] = (),
    only: str | Iterable[str] = (),
    overrides: Mapping[str, Scheme | FormatLike] | None = None,
    revision: str | None = None,
    subfolder: PathLike | None = None,
    variant: str | None = None,
    threads: int | None = None,
    executor: Executor | None = None,
    dry_run: bool = False,
    overwrite: bool = False,
    progress: Callable[[float, float], None] | None = None,
    calibrate: bool = False,
    text: PathLike | None = None,
    tokens: int | None = None,
    bits: float | None = None,
    imatrix: PathLike | None = None,
) -> dict[str, Any]:
    """Convert a checkpoint to a format or a scheme, and return the report that `narrowcast convert --json` prints.

    `src` is a .safetensors or .gguf file, a model folder, a diffusers pipeline or a Hugging Face model id. `dst` is a
    folder, a .gguf file, or a .safetensors file if `src` is a file. It changes only when the output is complete. A
    rerun after a failure reuses the shards that were finished.

    `runtime` picks the layout, the activations and the layers to quantize, and refuses what it would not load.

    `only` replaces the default choice of tensors. `overrides` gives tensors another scheme, a wide format or "keep",
    and its last match wins. `skip` beats both. Each takes globs for whole names.

    `calibrate` runs the model on so many `tokens` of its own text, or of the file `text`, and chooses the scales and
    codes that keep its outputs best. `bits` also raises the layers that matter most, up to that average. `imatrix` is
    llama.cpp's importance matrix, which weights the search for scales.

    With an `executor`, each shard is one task on it, and its workers must see `src` and `dst` under the same paths.
    `progress` is called, from any thread, with the source bytes just done and the number in all.
    """
    request = parse_request(
        to,
        layout=layout,
        rule=rule,
        block=block,
        skip=skip,
        only=only,
        overrides=overrides,
        runtime=runtime,
        activations=activations,
        to_gguf=container_by_suffix(checked_path("dst", dst).name) is GGUF,
        imatrix=None if imatrix is None else checked_path("imatrix", imatrix),
        calibration=parse_calibration(calibrate, text, tokens, bits),
    )
    threads = None if threads is None else checked_integer("threads", threads, 1, 4096)
    if executor is not None and not isinstance(executor, Executor):
        raise TypeError(f"executor must be a concurrent.futures.Executor, such as a Dask client's, not {executor!r}")
    if progress is not None and not callable(progress):
        raise TypeError(f"progress must be a function of the bytes just done and the number in all, not {progress!r}")
    # This comes before any download, since it fails without the extra.
    calibrator_class = _hooks.calibrator_class() if request.calibration else None
    destination = destination_path(dst, overwrite)
    source = open_model(src, revision=revision, subfolder=subfolder, variant=variant)
    started = time.perf_counter()
    file_container = container_by_suffix(destination.name)
    if file_container and file_container.holds_layouts and not source.path.is_file():
        raise CheckpointError(f"{dst} names a file, but the source is a whole model: give a folder")
    job = _plan(source, file_container, request)
    replan = partial(_plan_again, source, file_container, job)
    stamps = job.stamps()
    check_apart([source.path, *(Path(file.path) for file in stamps)], destination)
    staging = Staging(destination, job.written_files, overwrite)
    calibrator = calibrator_class and calibrator_class(job, replan)
    if dry_run:
        return make_report(job, destination, None, time.perf_counter() - started)
    try:
        with staging.held():
            if calibrator:
                job = replan(replace(request, findings=calibrator.run(staging.calibration)))
            tasks, output_paths = _tasks(job, staging, threads)
            with staging.writing(output_paths):
                result = _write_shards(tasks, executor, progress)
                _assemble(job, output_paths, staging.output)
                check_unchanged(stamps)
                staging.publish()
    except OSError as error:
        # A failed write, as on a full disk, does not say where.
        if error.errno and not error.filename:
            error.filename = str(destination)
        raise
    return make_report(job, destination, result, time.perf_counter() - started)


def _plan(source: Source | Pipeline, file_container: Container | None, request: Request) -> Job:
    job = plan_gguf_job(source, request) if request.mixes else plan_job(source, request, file_container)
    return with_importance(job, request.imatrix) if request.imatrix else job


def _plan_again(source: Source | Pipeline, file_container: Container | None, first: Job, request: Request) -> Job:
    """For a request with findings. They hold only for what `--to` was first taken to mean."""
    mixes = (first.target,) if request.mixes else ()
    return _plan(source, file_container, replace(request, encodings=(first.encoding,), mixes=mixes))


def _tasks(job: Job, staging: Staging, threads: int | None) -> tuple[list[tuple[str, Task]], dict[Path, Path]]:
    """Each task with the prefix of its tensors' names, and where each one's file will go."""
    tasks, output_paths = [], {}
    for plan in job.plans:
        for shard in plan.shards:
            # A shard is written under its fingerprint, by which a rerun finds it, and gets its own name at the end.
            path = staging.shards / (shard.fingerprint() + shard.container.suffix)
            tasks.append((plan.component.prefix, Task(shard, path, threads)))
            output_paths[path] = staging.output if job.is_lone_file else staging.output / shard.name
    return tasks, output_paths


def _write_shards(
    tasks: list[tuple[str, Task]], executor: Executor | None, progress: Callable[[float, float], None] | None
) -> WriteResult:
    """Write the shards that no earlier run has finished."""
    differences: dict[str, Difference] = {}
    threads: list[int] = []
    source_bytes = sum(task.shard.source_bytes for _, task in tasks)

    def advance(done: float) -> None:
        if progress:
            progress(done, source_bytes)

    def record(prefix: str, changes: dict[str, Difference]) -> None:
        differences.update((prefix + name, change) for name, change in changes.items())

    def finish(prefix: str, result: TaskResult) -> None:
        record(prefix, result.differences)
        threads.append(result.threads)

    pending, reused_bytes = [], 0
    for prefix, task in tasks:
        if (earlier := task.finished()) is None:
            pending.append((prefix, task))
        else:
            record(prefix, earlier)
            reused_bytes += task.shard.source_bytes
    advance(reused_bytes)
    if executor is None:
        for prefix, task in pending:
            finish(prefix, task.run(advance))
    else:
        futures = {}
        try:
            for prefix, task in pending:
                futures[executor.submit(task.run)] = prefix, task
            for future in as_completed(futures):
                prefix, task = futures[future]
                finish(prefix, future.result())
                advance(task.shard.source_bytes)
        finally:
            for future in futures:
                future.cancel()
    return WriteResult(differences, len(tasks) - len(pending), max(threads, default=None))


def _assemble(job: Job, output_paths: dict[Path, Path], output: Path) -> None:
    """Fill the staged `output` with the side files, the JSON documents, the model card and the finished shards."""

    def with_folder(path: Path) -> Path:
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    for name in job.copied_files:
        shutil.copyfile(job.source.path / name, with_folder(output / name))
    for name, document in job.documents.items():
        # Piece by piece, because an index can have half a million lines.
        with with_folder(output / name).open("w", encoding="utf-8", newline="\n") as file:
            if isinstance(document, str):
                file.write(document)
            else:
                json.dump(document, file, indent=2)
                file.write("\n")
    if not job.is_lone_file:
        (output / CARD_FILE).write_bytes(job.card())
    for shard, output_path in output_paths.items():
        shard.rename(with_folder(output_path))
