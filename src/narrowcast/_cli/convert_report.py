"""Printing the report of `narrowcast convert`."""

from collections import defaultdict
from typing import Any

from narrowcast._cli.output import complain, counted, error_text, group_by_glob, print_table, say, size_text

_MOST_NAMES = 8


def print_report(report: dict[str, Any], asked_threads: int | None) -> None:
    _print_tables(report)
    _print_omissions(report)
    _print_summary(report, asked_threads)
    if report["calibration"]:
        _print_calibration(report["calibration"])
    for warning in report["warnings"]:
        complain(warning, "warning")
    _print_runtimes(report)


def _print_tables(report: dict[str, Any]) -> None:
    groups = defaultdict(list)
    for tensor in report["tensors"].values():
        groups[tensor["from"], tensor["to"], tensor["action"]].append(tensor)
    rows = []
    for (before, after, action), tensors in groups.items():
        source_bytes = sum(tensor["source_bytes"] for tensor in tensors)
        output_bytes = sum(tensor["output_bytes"] for tensor in tensors)
        worst = None if report["dry_run"] else max(tensor["relative_error"] or 0 for tensor in tensors)
        sizes = size_text(source_bytes), size_text(output_bytes)
        rows.append((before, after, action, len(tensors), *sizes, error_text(worst)))
    # What is only copied comes last.
    rows.sort(key=lambda row: row[2] == "copy")
    print_table(("From", "To", "Action", "Tensors", "Before", "After", "Worst error"), rows, text_columns=3)
    say()
    if report["dry_run"]:
        print_table(("Tensors", "Action", "To", "Count"), _plan_rows(report["tensors"]), text_columns=3)
        say()


def _plan_rows(tensors: dict[str, dict[str, Any]]) -> list[tuple[str, str, str, int]]:
    outcomes = defaultdict(list)
    for name, tensor in tensors.items():
        outcomes[tensor["action"], tensor["to"]].append(name)
    return sorted(
        (glob, *outcome, len(members))
        for outcome, names in outcomes.items()
        for glob, members in group_by_glob(names).items()
    )


def _print_omissions(report: dict[str, Any]) -> None:
    by_reason = defaultdict(list)
    for name, reason in report["left_wide"].items():
        by_reason[reason].append(name)
    if by_reason:
        say("Not quantized:")
    for reason, names in by_reason.items():
        count = f" ({len(names)} tensors)" if len(names) > 1 else ""
        say(f"  {_listed(list(group_by_glob(names)), 3)}{count}: {reason}")
    if names := report["moved_together"]:
        say(f"Moved together with the layers that the runtime fuses them with: {_listed(list(group_by_glob(names)))}")
    if names := report["left_out_files"]:
        say(f"Not copied: {_listed(names)}")


def _listed(names: list[str], most: int = _MOST_NAMES) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def _print_summary(report: dict[str, Any], asked_threads: int | None) -> None:
    what = report["target"]
    if report["layout"]:
        what += f" in the {report['layout']} layout"
    if report["activations"] != "none":
        what += f", with {report['activations']} activations"
    sizes = f"{size_text(report['source_bytes'])} to {size_text(report['output_bytes'])}"
    say(f"{'Would write' if report['dry_run'] else 'Wrote'} {report['destination']}: {what}, {sizes}")
    if report["dry_run"]:
        return
    if report["reused_shards"]:
        details = [f"{report['reused_shards']} of {report['shards']} shards reused"]
    else:
        details = [f"{size_text(report['source_bytes'] / report['seconds'])}/s"]
    if threads := report["threads"]:
        fewer = f" of the {asked_threads} asked for" if asked_threads and threads < asked_threads else ""
        details.append(counted(threads, "thread") + fewer)
    rule = f" with the {report['rule']} rule" if report["rule"] else ""
    error = error_text(report["relative_error"])
    say(f"Relative error {error}{rule}, in {report['seconds']:.1f} s ({', '.join(details)})")


def _print_calibration(calibration: dict[str, Any]) -> None:
    text = "the model's own text" if calibration["own_text"] else "the given text"
    reused = f", {counted(count, 'layer')} reused" if (count := calibration["reused_layers"]) else ""
    tensors = counted(calibration["tensors"], "tensor")
    say(f"Calibrated {tensors} on {calibration['tokens']} tokens of {text} ({calibration['device']}{reused})")
    if raised := calibration["raised"]:
        say(f"Raised {counted(len(raised), 'tensor')}, for an average of {calibration['bits']:.3f} bits a weight")
    say("Calibration accepts more weight error to get better outputs: judge it with `narrowcast evaluate`")


def _print_runtimes(report: dict[str, Any]) -> None:
    """Runtimes with the same verdict and reason share a line."""
    for loads, heading in ((True, "Loads in:"), (None, "Not known to load in:"), (False, "Does not load in:")):
        by_reason = defaultdict(list)
        for name, verdict in report["runtimes"].items():
            if verdict["loads"] is loads:
                by_reason[verdict["reason"]].append(name)
        if by_reason:
            say()
            say(heading)
        for reason, names in by_reason.items():
            say(f"  {', '.join(names)}: {reason}")
            for name in names:
                if line := report["load_lines"].get(name):
                    if loads is False:
                        say(f"    narrowcast's own loader does load it into {name}, and keeps the weights packed:")
                    say(f"    {line}")
