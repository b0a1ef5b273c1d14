"""The benchmarks of quality: their targets, and what the product takes from their results."""

import json
import subprocess
import sys

import pytest

pytest.importorskip("transformers")

from benchmarks import recorded, report
from benchmarks.quality import rules, tables, targets
from narrowcast._checkpoint.convert.default_rules import default_rule
from tests.quality import models


@pytest.mark.parametrize(
    "label", [label for label, scheme in rules.SCHEMES.items() if "best" in rules.rules_of(scheme)]
)
def test_the_default_rule_follows_the_measurements(label):
    rows, scheme = recorded.read("quality/rules")["rows"], rules.SCHEMES[label]
    chosen, measured = default_rule(scheme), list(rows[f"{label}, best"])
    assert len(measured) >= 3
    ratios = {rule: tables.relative_kl(rows, label, rule) for rule in rules.rules_of(scheme)}
    assert ratios[chosen] < 1.03 * min(ratios.values())
    if chosen != "best":
        recent = [model for model in measured if "SmolLM2" in model]
        assert len(recent) == 3 and tables.relative_kl(rows, label, chosen, recent) < 1


def test_a_missed_target_is_found():
    def row(prose, code, **others):
        return {"prose": {"kl": prose}, "code": {"kl": code}, **others}

    rows = {
        "nvfp4, default rule": row(1, 1),
        "nvfp4, calibrated": row(0.41, 0.43, seconds=9, **{"rounding seconds": 3}),
        "nvfp4, llm-compressor": row(0.3, 0.6, seconds=10, **{"rounding seconds": 10}),
    }
    assert [target.name for target in targets.of_calibration(rows) if not target.is_met] == [
        "nvfp4, calibrated / nvfp4, default rule, code",
        "nvfp4, rounding seconds / llm-compressor's",
    ]


def test_rules_are_measured_on_a_tiny_model(tmp_path):
    model, results = str(models.save("gpt_neox", tmp_path / "model")), tmp_path / "rules.json"
    options = ["--prose", report.ROOT / "README.md", "--json", results, "--models", model, "--tokens", "512"]
    command = [sys.executable, "-m", "benchmarks.quality.rules", *options, "--schemes", "nvfp4", "int8_channel"]
    subprocess.run(command, cwd=report.ROOT, check=True, capture_output=True)
    kl = {name: row[model]["kl"] for name, row in json.loads(results.read_text())["rows"].items()}
    assert 0 < 10 * kl["int8_channel, amax"] < min(kl["nvfp4, best"], kl["nvfp4, amax"])
