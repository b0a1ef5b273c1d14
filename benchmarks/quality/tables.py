"""The tables of KL in the manual. Each `quality_...` makes one marked section."""

import statistics

from benchmarks import recorded
from benchmarks.markdown import MISSED, grid, number, table
from benchmarks.products.tables import described_processor
from benchmarks.quality import targets
from benchmarks.quality.rules import MODELS, SCHEMES, rules_of
from narrowcast._checkpoint.convert.default_rules import default_rule


def _sizes(kind):
    return [path.stem.removeprefix(f"{kind}-") for path in sorted(recorded.FOLDER.glob(f"quality/{kind}-*.json"))]


def _rows(name):
    return recorded.read(f"quality/{name}")["rows"]


def _kl(row):
    return " / ".join(f"{row[text]['kl']:.4f}" for text in targets.TEXTS)


def _mark(found, *starts):
    return MISSED * any(not target.is_met and target.name.startswith(starts) for target in found)


def _place(item):
    """By scheme, and then from the highest KL down."""
    name, row = item
    return ("nvfp4", "mxfp4", "int4", name).index(name.partition(",")[0]), -sum(
        row.get(text, {"kl": 0})["kl"] for text in targets.TEXTS
    )


def quality_calibration():
    cells = {}
    for size in _sizes("calibration"):
        rows = _rows(f"calibration-{size}")
        found = list(targets.of_calibration(rows))
        for name, row in sorted(rows.items(), key=_place):
            if "prose" in row:
                scheme, _, method = name.partition(", ")
                text, base = _kl(row), rows[f"{scheme}, default rule"]
                if row is not base:
                    text += ", " + " / ".join(f"{row[each]['kl'] / base[each]['kl']:.2f}x" for each in targets.TEXTS)
                starts = (name, f"{scheme}, mean KL") if method == "calibrated" else (name,)
                cells[name, f"SmolLM2-{size}-Instruct"] = text + _mark(found, *starts)
    return grid("KL, and its share of the default rule's", cells)


def quality_times():
    lines = []
    for size in _sizes("calibration"):
        rows = _rows(f"calibration-{size}")
        found = list(targets.of_calibration(rows))
        for scheme in dict.fromkeys(name.partition(",")[0] for name in rows):
            ours, theirs = (rows.get(f"{scheme}, {method}", {}) for method in ("calibrated", "llm-compressor"))
            if "seconds" in ours and "seconds" in theirs:
                cells = [
                    f"{number(ours[key])} / {number(theirs[key])}, {theirs[key] / ours[key]:.1f}x as fast"
                    + _mark(found, f"{scheme}, {key}")
                    for key in ("seconds", "rounding seconds")
                ]
                lines.append([f"{size}, {scheme}", *cells, number(ours["sampling seconds"])])
    return table(["Seconds, ours / llm-compressor's", "Whole process", "Rounding", "Our sampling"], lines)


def quality_gguf():
    lines = []
    for size in _sizes("gguf"):
        rows = _rows(f"gguf-{size}")
        missed = MISSED * any(not target.is_met for target in targets.of_gguf(rows))
        for name, row in rows.items():
            title = f"{size}, {name}"
            lines.append(
                [title, _kl(row) + missed * (name == targets.OUR_GGUF), f"{row['bytes']:,}", str(row["chunks"])]
            )
    return table(["Model and file", "KL", "Bytes", "Chunks of 512 tokens, half scored"], lines)


def quality_hardware():
    run, rows = recorded.read("quality/calibration-135M")["runs"][-1], _rows("calibration-135M")
    versions = f"torch {run['versions']['torch']} and llm-compressor {rows['nvfp4, llm-compressor']['version']}"
    return f"All ran on the CPU, with {versions}: {described_processor(run)}.\nThe raw results have each run's commit."


def relative_kl(rows, label, rule, models=None):
    """Over that of `best`: the geometric mean across the models."""
    own, best = rows[f"{label}, {rule}"], rows[f"{label}, best"]
    return statistics.geometric_mean(own[model]["kl"] / best[model]["kl"] for model in models or own)


def quality_schemes():
    rows, lines = _rows("rules"), []
    for label, scheme in SCHEMES.items():
        rules = rules_of(scheme)
        chosen = default_rule(scheme) if len(rules) > 1 else rules[0]
        measured = [rows[f"{label}, {rule}"][MODELS[0]] for rule in (rules[0], chosen)]
        default, own = (f"{each['error']:.4f} / {each['kl']:#.3g}" for each in measured)
        others = [f"`{rule}` {relative_kl(rows, label, rule):.2f}x" for rule in rules[:-1]]
        lines.append([f"`{label}`", default, f"`{chosen}`", own, ", ".join(others)])
    return table(
        ["Scheme", "Error / KL by default", "The rule of `convert`", "Its error / KL", "KL over `best`'s"], lines
    )


def quality_headline():
    """For the README."""
    rows = _rows("calibration-135M")
    default, calibrated, peer = (
        statistics.mean(rows[f"nvfp4, {method}"][text]["kl"] for text in targets.TEXTS)
        for method in ("default rule", "calibrated", "llm-compressor")
    )
    return (
        f"With no data set, `--calibrate` takes that model's KL in NVFP4 from {default:.3f} to {calibrated:.3f},\n"
        f"over prose and code. llm-compressor's GPTQ on WikiText has {peer:.3f}."
    )
