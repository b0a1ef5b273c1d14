"""Running a conversion from start to end."""

import json
import shutil
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Executor, as_completed
from pathlib import Path
from typing import Any

from narrowcast._checkpoint.checkpoint import read_checkpoint
from narrowcast._checkpoint.convert.destination import check_apart, destination_path, names_file
from narrowcast._checkpoint.convert.plan import Plan, make_plan
from narrowcast._checkpoint.convert.report import make_report
from narrowcast._checkpoint.convert.shard import Task
from narrowcast._checkpoint.convert.staging import Staging
from narrowcast._checkpoint.convert.target import parse_target
from narrowcast._checkpoint.difference import Difference
from narrowcast._checkpoint.source import SUFFIX, PathLike, open_source
from narrowcast._checkpoint.stamps import check_unchanged, stamp
from narrowcast._errors import CheckpointError
from narrowcast._formats import FormatLike, checked_integer
from narrowcast._schemes import Scheme


def convert(
    src: PathLike,
    dst: PathLike,
    *,
    to: Scheme | FormatLike,
    layout: str | None = None,
    rule: str | None = None,
    block: tuple[int, int] | None = None,
    skip: str | Iterable[str] = (),
    only: str | Iterable[str] = (),
    threads: int | None = None,
    executor: Executor | None = None,
    dry_run: bool = False,
    overwrite: bool = False,
    progress: Callable[[float, float], None] | None = None,
) -> dict[str, Any]:
    """Convert a checkpoint to a format or a scheme, and return the report that `narrowcast convert --json` prints.

    `src` is a .safetensors file, a model folder or a Hugging Face model id. `dst` is a folder, or a .safetensors file
    if `src` is one, and appears only when it is complete. A rerun after a failure reuses the shards that were finished.

    `only` replaces the default choice of tensors and `skip` beats both; each takes globs for whole names. With an
    `executor`, each shard is one task on it, and its workers must see `src` and `dst` under the same paths. `progress`
    is called, from any thread, with the source bytes just done and the number in all.
    """
    target = parse_target(to, layout, rule, block)
    skip, only = _globs("skip", skip), _globs("only", only)
    threads = None if threads is None else checked_integer("threads", threads, 1, 4096)
    if executor is not None and not isinstance(executor, Executor):
        raise TypeError(f"executor must be a concurrent.futures.Executor, such as a Dask client's, not {executor!r}")
    if progress is not None and not callable(progress):
        raise TypeError(f"progress must be a function of the bytes just done and the number in all, not {progress!r}")
    destination = destination_path(dst, overwrite)
    source = open_source(src)
    started = time.perf_counter()
    to_file = names_file(destination)
    if to_file and not source.path.is_file():
        raise CheckpointError(f"{dst} names a file, but the source is a whole model: give a folder")
    plan = make_plan(read_checkpoint(source), target, skip, only, to_file=to_file)
    folder = source.path if source.path.is_dir() else source.path.parent
    described_by = ["config.json"] if source.config is not None else []
    others = [folder / name for name in (*described_by, source.index_name, *plan.copied_files) if name]
    stamps = [*(header.stamp for header in source.shards.values()), *map(stamp, others)]
    check_apart([source.path, *(Path(file.path) for file in stamps)], destination)
    written = [*(shard.name for shard in plan.shards), *plan.documents, *plan.copied_files]
    staging = Staging(destination, written, overwrite)
    if dry_run:
        return make_report(plan, destination, None, 0, time.perf_counter() - started)

    size = sum(shard.source_bytes for shard in plan.shards)
    tasks = [Task(shard, staging.shards / (shard.fingerprint() + SUFFIX), threads) for shard in plan.shards]
    places = {task.path: staging.output if to_file else staging.output / task.shard.name for task in tasks}
    try:
        with staging.opened(places):
            differences, reused = _run(tasks, executor, lambda done: progress(done, size) if progress else None)
            _assemble(plan, places, staging.output)
            check_unchanged(stamps)
            staging.publish()
    except OSError as error:
        # A failed write, as on a full disk, does not say where.
        if error.errno and not error.filename:
            error.filename = str(destination)
        raise
    return make_report(plan, destination, differences, reused, time.perf_counter() - started)


def _globs(name: str, globs: str | Iterable[str]) -> list[str]:
    result = list(globs) if isinstance(globs, Iterable) and not isinstance(globs, str) else [globs]
    if not all(isinstance(glob, str) for glob in result):
        raise TypeError(f"{name} must be a glob or a list of globs, not {globs!r}")
    return result


def _run(
    tasks: Sequence[Task], executor: Executor | None, advance: Callable[[float], None]
) -> tuple[dict[str, Difference], int]:
    """Every tensor's error, and how many shards an earlier run had finished."""
    differences, pending, reused_bytes = {}, [], 0
    for task in tasks:
        if (earlier := task.finished()) is None:
            pending.append(task)
        else:
            differences.update(earlier)
            reused_bytes += task.shard.source_bytes
    advance(reused_bytes)
    if executor is None:
        for task in pending:
            differences.update(task.run(advance).differences)
    else:
        futures = {}
        try:
            for task in pending:
                futures[executor.submit(task.run)] = task
            for future in as_completed(futures):
                differences.update(future.result().differences)
                advance(futures[future].shard.source_bytes)
        finally:
            for future in futures:
                future.cancel()
    return dict(sorted(differences.items())), len(tasks) - len(pending)


def _assemble(plan: Plan, places: dict[Path, Path], output: Path) -> None:
    def with_folder(path: Path) -> Path:
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    for name in plan.copied_files:
        shutil.copyfile(plan.checkpoint.source.path / name, with_folder(output / name))
    for name, document in plan.documents.items():
        # Piece by piece, because an index can have half a million lines.
        with with_folder(output / name).open("w", encoding="utf-8", newline="\n") as file:
            json.dump(document, file, indent=2)
            file.write("\n")
    for shard, place in places.items():
        shard.rename(with_folder(place))
