"""The published figures agree with the raw results, and the benchmarks still run."""

import json
import os
import re
import subprocess
import sys

import pytest

from benchmarks import recorded, report

PAGE = report.ROOT / "docs" / "performance.md"
CELL = re.compile(r"(\*\*)?([\d.]+) (ms|µs), ([\d.]+)x ([^*]+)(?:\*\*)?")
COLUMNS = {"H100": 0, "cpu x1": 1, "cpu x16": 2}


@pytest.mark.parametrize("page", report.PAGES, ids=lambda page: page.name)
def test_the_figures_are_current(page):
    text = page.read_text(encoding="utf-8")
    assert report.rewritten(text) == text, "run: python -m benchmarks.report"


@pytest.mark.parametrize("page", report.PAGES, ids=lambda page: page.name)
def test_every_line_of_a_speed_table_is_generated(page):
    text = page.read_text(encoding="utf-8")
    lines = [line for line in text.splitlines() if re.match(r"\|.*\d(%|x | ms| µs)", line)]
    assert lines
    for line in lines:
        assert report.rewritten(text.replace(line, "| 999x |")) == text, line


def test_the_chart_is_current():
    assert report.chart_digest().encode() in report.CHART.read_bytes(), "run: python -m benchmarks.report"


def test_the_page_shows_every_comparison_and_marks_every_loss():
    """Reads the page and the JSON without the code that makes the tables."""
    cells = {}
    for line in PAGE.read_text(encoding="utf-8").splitlines():
        if line.startswith("| "):
            job, *others = line[2:-2].split(" | ")
            cells.setdefault(job, others)
    files = [json.loads(path.read_text(encoding="utf-8")) for path in recorded.FOLDER.glob("*.json")]
    rows = [row for file in files if "run" in file for row in file["rows"] if row["suite"] == "peers"]
    assert rows
    for row in rows:
        cell = cells[row["name"].removesuffix(", large")][COLUMNS[row["machine"]]]
        bold, time, unit, speed, peer = CELL.fullmatch(cell).groups()
        # Two significant digits are within 5%.
        assert float(time) * {"ms": 1e-3, "µs": 1e-6}[unit] == pytest.approx(row["seconds"], rel=0.05), cell
        assert float(speed) == pytest.approx(row["value"], rel=0.05), cell
        assert row["peers"][peer] == min(row["peers"].values()), cell
        assert bool(bold) == (row["value"] < 0.95), cell


def test_a_row_of_each_suite_runs(tmp_path):
    pytest.importorskip("torch")
    names = {
        "shares": "dequantize mxfp4",
        "cliffs": "bf16 to e4m3, zero",
        "peers": "bf16 to e4m3, 1 x 4096",
        "overheads": "memory: encode",
        "small": "NumPy: f32 to e4m3",
    }
    results = tmp_path / "results.json"
    options = ["--device", "cpu", "--threads", "1", "--commit", "test", "--json", results]
    command = [sys.executable, "-m", "benchmarks", *options, "--match", f"^({'|'.join(names.values())})$"]
    # Compiling a peer would take most of a minute.
    environment = os.environ | {"PYTHONPATH": str(report.ROOT / "src"), "TORCHDYNAMO_DISABLE": "1"}
    finished = subprocess.run(command, cwd=report.ROOT, env=environment, capture_output=True, text=True)
    # The exit status is not checked, since a busy machine misses targets.
    assert finished.stdout.endswith(" 0 failed\n"), finished.stdout + finished.stderr
    rows = {row["suite"]: row for row in json.loads(results.read_text())["rows"]}
    assert {suite: row["name"] for suite, row in rows.items()} == names
    assert {"torch", "ml_dtypes"} <= rows["peers"]["peers"].keys()
