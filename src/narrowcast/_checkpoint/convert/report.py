"""What a conversion did, or would do, as data that JSON can hold."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from narrowcast._checkpoint.convert.budget import average_bits
from narrowcast._checkpoint.convert.job import Job
from narrowcast._checkpoint.convert.warnings import calibration_warnings, cast_warnings, plan_warnings
from narrowcast._checkpoint.tensors.difference import Difference, overall_error
from narrowcast._checkpoint.tensors.scheme_names import stored_encoding_name
from narrowcast._spec.formats import Format
from narrowcast._spec.schemes import Scheme, rules_for


@dataclass(frozen=True)
class WriteResult:
    """What writing the shards found."""

    differences: dict[str, Difference]
    reused_shards: int
    threads: int | None
    """The most that worked on one shard. None if every shard was reused."""


def make_report(job: Job, destination: Path, result: WriteResult | None, seconds: float) -> dict[str, Any]:
    """`result` is None for a dry run."""
    differences = result.differences if result else {}
    transfers = {
        plan.component.prefix + transfer.source.name: transfer
        for plan in job.plans
        for shard in plan.shards
        for transfer in shard.transfers
    }
    tensors: dict[str, dict[str, Any]] = {
        name: {
            "action": transfer.action,
            "from": stored_encoding_name(transfer.source),
            "to": stored_encoding_name(transfer.output),
            "source_bytes": transfer.source.nbytes,
            "output_bytes": transfer.output.nbytes,
            "relative_error": differences[name].relative_error if result else None,
        }
        for name, transfer in transfers.items()
    }
    runtime = job.request.runtime
    return {
        "source": str(job.source.path),
        "destination": str(destination),
        "target": job.target,
        "layout": job.layout,
        "rule": _rule(job),
        "runtime": runtime and runtime.name,
        "activations": _activations(job),
        "dry_run": result is None,
        "source_bytes": sum(entry.nbytes for plan in job.plans for entry in plan.component.source.entries.values()),
        "output_bytes": sum(tensor["output_bytes"] for tensor in tensors.values()),
        "seconds": seconds,
        "threads": result and result.threads,
        "shards": sum(len(plan.shards) for plan in job.plans),
        "reused_shards": result.reused_shards if result else 0,
        "relative_error": overall_error(differences) if result else None,
        "tensors": tensors,
        "left_wide": {
            plan.component.prefix + name: reason
            for plan in job.plans
            for name, reason in plan.assignment.not_quantized.items()
        },
        "moved_together": [
            plan.component.prefix + name for plan in job.plans for name in plan.assignment.moved_together
        ],
        "calibration": _calibration(job),
        "left_out_files": job.left_out_files,
        "warnings": [*job.notes, *plan_warnings(job), *calibration_warnings(job), *_cast_warnings(job, differences)],
        "runtimes": {
            name: {"loads": verdict.loads, "reason": verdict.reason} for name, verdict in job.verdicts.items()
        },
        "load_lines": job.load_lines(str(destination)),
    }


def _calibration(job: Job) -> dict[str, Any] | None:
    findings = job.request.findings
    if not findings.summary:
        return None
    return {
        **findings.summary,
        "tensors": len(findings.codes),
        "bits": average_bits(job),
        "raised": list(findings.raised),
        "fallbacks": dict(findings.fallbacks),
    }


def _rule(job: Job) -> str | None:
    """The rule that chose the scales of `--to`. `best` gives way to the default where no block is small enough."""
    encoding = job.encoding
    if not isinstance(encoding, Scheme):
        return None
    ours = {
        tensor.name
        for plan in job.plans
        for group in plan.assignment.outcome.groups
        if group.scheme == encoding
        for tensor in group.tensors
    }
    quantized = [t for plan in job.plans for t in plan.transfers if t.action == "quantize" and t.source.name in ours]
    rule = quantized[0].rule if quantized else job.request.rule_for(encoding)
    if rule == "best" and quantized and not any(transfer.is_searched for transfer in quantized):
        return rules_for(encoding)[0]
    return rule


def _activations(job: Job) -> str:
    """What the config declares for activations: static if any layer's are, else dynamic if any are, else none."""
    kinds = {group.activations.kind for plan in job.plans for group in plan.assignment.outcome.groups}
    return next((kind for kind in ("static", "dynamic") if kind in kinds), "none")


def _cast_warnings(job: Job, differences: dict[str, Difference]) -> Iterator[str]:
    by_format: dict[Format, dict[str, Difference]] = defaultdict(dict)
    for plan in job.plans:
        for transfer in plan.transfers if differences else ():
            if transfer.action == "cast" and transfer.output.format:
                name = plan.component.prefix + transfer.source.name
                by_format[transfer.output.format][name] = differences[name]
    for format, changes in by_format.items():
        yield from cast_warnings(format, dict(sorted(changes.items())))
