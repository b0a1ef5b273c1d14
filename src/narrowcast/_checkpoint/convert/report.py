"""What a conversion did, or would do, as data that JSON can hold."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from narrowcast._checkpoint.convert.plan import Plan
from narrowcast._checkpoint.convert.target import Scaling, describe, suitable_scheme
from narrowcast._checkpoint.difference import Difference, total
from narrowcast._checkpoint.header import DTYPE_NAMES
from narrowcast._checkpoint.tensors import Tensor
from narrowcast._formats import Format, is_wide

# Scaled FP8 has an error of about 0.027 on any weights, so these mean that values fell outside the format's range.
_LARGE_ERROR = 0.05
_LARGE_TENSOR_ERROR = 0.1


def kind_of(tensor: Tensor) -> str:
    return describe(tensor.format, tensor.scheme) if tensor.format else DTYPE_NAMES[tensor.pieces[0].data.dtype]


def make_report(
    plan: Plan, destination: Path, differences: dict[str, Difference] | None, reused_shards: int, seconds: float
) -> dict[str, Any]:
    """`differences` is None for a dry run."""
    source, target = plan.checkpoint.source, plan.target
    transfers = [transfer for shard in plan.shards for transfer in shard.transfers]
    tensors = {
        transfer.source.name: {
            "action": transfer.action,
            "from": kind_of(transfer.source),
            "to": kind_of(transfer.target),
            "source_bytes": transfer.source.nbytes,
            "output_bytes": transfer.target.nbytes,
            "relative_error": differences[transfer.source.name].relative_error if differences else None,
        }
        for transfer in transfers
    }
    return {
        "source": str(source.path),
        "destination": str(destination),
        "target": describe(target.scheme.element, target.scheme) if isinstance(target, Scaling) else target.name,
        "layout": target.layout.name if isinstance(target, Scaling) else None,
        "rule": target.rule if isinstance(target, Scaling) else None,
        "dry_run": differences is None,
        "source_bytes": sum(entry.nbytes for entry in source.entries.values()),
        "output_bytes": sum(transfer.target.nbytes for transfer in transfers),
        "seconds": seconds,
        "shards": len(plan.shards),
        "reused_shards": reused_shards,
        "relative_error": overall_error(differences) if differences else None,
        "tensors": tensors,
        "left_wide": plan.left_wide,
        "left_out_files": plan.left_out_files,
        "warnings": [
            *plan.warnings,
            *(_cast_warnings(target, differences) if differences and isinstance(target, Format) else ()),
        ],
    }


def overall_error(differences: dict[str, Difference]) -> float | None:
    """Across the tensors that differ: those left as they were would only dilute it."""
    return total([change for change in differences.values() if change.error or change.nonfinite]).relative_error


def _cast_warnings(format: Format, differences: dict[str, Difference]) -> Iterator[str]:
    if broken := [name for name, change in differences.items() if change.nonfinite]:
        count = sum(differences[name].nonfinite for name in broken)
        what = f"overflow {format.name} and became infinite" if is_wide(format) else "were not finite, and changed"
        yield f"{count} values {what}, first in {broken[0]}"
    worst = max(differences, key=lambda name: differences[name].relative_error or 0)
    overall, largest = overall_error(differences) or 0, differences[worst].relative_error or 0
    if not is_wide(format) and (overall > _LARGE_ERROR or largest > _LARGE_TENSOR_ERROR):
        yield (
            f"the error is large ({overall:.3f} in all, {largest:.3f} in {worst}), because a plain cast has no scales: "
            f"--to {suitable_scheme(format)} would suit"
        )
