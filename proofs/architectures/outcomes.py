"""The results of the check.

An architecture's record has its "class", and either "unbuilt", the reason why it cannot be built or run in bfloat16,
or its kinds of "inputs", whether it "generates", and under "schemes" each one's "outcome" and "reason".
"""

import json
from collections import Counter
from importlib.metadata import version

MATCHES = "matches"
WARNED = "said it would not load"
FALSE_ALARM = "false alarm"
REFUSED = "refused by convert"
SILENT_FAILURE = "SILENT FAILURE"
OUTCOMES = (MATCHES, WARNED, FALSE_ALARM, REFUSED, SILENT_FAILURE)


def progress(model_type, record):
    if "unbuilt" in record:
        return f"{model_type}: NOT RUN, as it cannot be built or run in bfloat16: {record['unbuilt']}"
    results = record["schemes"]
    lines = [f"{model_type}: " + ", ".join(f"{scheme} {result['outcome']}" for scheme, result in results.items())]
    for scheme, result in results.items():
        if result["outcome"] == SILENT_FAILURE:
            lines.append(f"    {scheme}: {result['reason']}")
    return "\n".join(lines)


def counts(records):
    """For each scheme, how many architectures had each outcome."""
    by_scheme = {}
    for record in records.values():
        for scheme, result in record.get("schemes", {}).items():
            by_scheme.setdefault(scheme, Counter())[result["outcome"]] += 1
    return by_scheme


def failing(records):
    return sorted(name for name, record in records.items() if any(map(_is_silent, record.get("schemes", {}).values())))


def _is_silent(result):
    return result["outcome"] == SILENT_FAILURE


def summary(records):
    built = sum("unbuilt" not in record for record in records.values())
    lines = [f"\n{built} of {len(records)} architectures were built, and run in bfloat16."]
    for scheme, count in counts(records).items():
        lines.append(f"{scheme}: " + ", ".join(f"{outcome} {count[outcome]}" for outcome in OUTCOMES))
    return "\n".join(lines)


def write(records, path):
    """JSON with one line for each architecture, so that a change reads well as a diff."""
    versions = {name: version(name) for name in ("transformers", "compressed-tensors", "torch")}
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(records[name])}" for name in sorted(records))
    path.write_text(f'{{"versions": {json.dumps(versions)}, "architectures": {{\n{lines}\n}}}}\n', newline="\n")
