"""What a conversion did, or would do, as data that JSON can hold."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from narrowcast._checkpoint.convert.encodings import name_of
from narrowcast._checkpoint.convert.job import Job
from narrowcast._checkpoint.convert.warnings import cast_warnings, plan_warnings
from narrowcast._checkpoint.tensors.difference import Difference, overall_error
from narrowcast._checkpoint.tensors.scheme_names import kind_of
from narrowcast._spec.formats import Format
from narrowcast._spec.schemes import Scheme, rules_for


@dataclass(frozen=True)
class Run:
    """What writing the shards found."""

    differences: dict[str, Difference]
    reused_shards: int
    threads: int | None
    """The most that worked on one shard. None if every shard was reused."""


def make_report(job: Job, destination: Path, run: Run | None, seconds: float) -> dict[str, Any]:
    """`run` is None for a dry run."""
    differences = run.differences if run else {}
    transfers = {
        plan.component.prefix + transfer.source.name: transfer
        for plan in job.plans
        for shard in plan.shards
        for transfer in shard.transfers
    }
    tensors = {
        name: {
            "action": transfer.action,
            "from": kind_of(transfer.source),
            "to": kind_of(transfer.target),
            "source_bytes": transfer.source.nbytes,
            "output_bytes": transfer.target.nbytes,
            "relative_error": differences[name].relative_error if run else None,
        }
        for name, transfer in transfers.items()
    }
    runtime = job.request.runtime
    return {
        "source": str(job.source.path),
        "destination": str(destination),
        "target": name_of(job.target),
        "layout": job.layout,
        "rule": _rule(job),
        "runtime": runtime and runtime.name,
        "activations": _activations(job),
        "dry_run": run is None,
        "source_bytes": sum(entry.nbytes for plan in job.plans for entry in plan.component.source.entries.values()),
        "output_bytes": sum(transfer.target.nbytes for transfer in transfers.values()),
        "seconds": seconds,
        "threads": run and run.threads,
        "shards": sum(len(plan.shards) for plan in job.plans),
        "reused_shards": run.reused_shards if run else 0,
        "relative_error": overall_error(differences) if run else None,
        "tensors": tensors,
        "left_wide": {
            plan.component.prefix + name: reason for plan in job.plans for name, reason in plan.choice.left_wide.items()
        },
        "moved_together": [plan.component.prefix + name for plan in job.plans for name in plan.choice.moved],
        "left_out_files": job.left_out_files,
        "warnings": [*plan_warnings(job), *_cast_warnings(job, differences)],
        "runtimes": {name: {"loads": answer.loads, "reason": answer.reason} for name, answer in job.verdicts.items()},
        "load_lines": job.load_lines(str(destination)),
    }


def _rule(job: Job) -> str | None:
    """The rule that chose the scales of `--to`. `best` gives way to the default where no block is small enough."""
    target = job.target
    if not isinstance(target, Scheme):
        return None
    ours = {
        tensor.name
        for plan in job.plans
        for group in plan.choice.outcome.groups
        if group.scheme == target
        for tensor in group.tensors
    }
    quantized = [t for plan in job.plans for t in plan.transfers if t.action == "quantize" and t.source.name in ours]
    rule = job.request.rule_for(target)
    if rule == "best" and quantized and not any(transfer.is_searched for transfer in quantized):
        return rules_for(target)[0]
    return rule


def _activations(job: Job) -> str:
    """What the config declares for the layers that have the most: static, dynamic or none."""
    kinds = {group.activations.kind for plan in job.plans for group in plan.choice.outcome.groups}
    return next((kind for kind in ("static", "dynamic") if kind in kinds), "none")


def _cast_warnings(job: Job, differences: dict[str, Difference]) -> Iterator[str]:
    by_format: dict[Format, dict[str, Difference]] = defaultdict(dict)
    for plan in job.plans:
        for transfer in plan.transfers if differences else ():
            if transfer.action == "cast" and transfer.target.format:
                name = plan.component.prefix + transfer.source.name
                by_format[transfer.target.format][name] = differences[name]
    for format, changes in by_format.items():
        yield from cast_warnings(format, dict(sorted(changes.items())))
