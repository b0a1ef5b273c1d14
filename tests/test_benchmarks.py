"""The published figures agree with the raw results, and the benchmarks still run."""

import json
import os
import re
import runpy
import subprocess
import sys
from concurrent.futures import BrokenExecutor
from functools import partial

import numpy as np
import pytest

import narrowcast as nc
from benchmarks import recorded, report
from benchmarks.processes import Process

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
        if line.startswith("| ") and CELL.search(line):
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


def run(*options):
    command = [sys.executable, "-m", "benchmarks", "--device", "cpu", "--threads", "1", *options]
    # Compiling a peer would take most of a minute.
    environment = os.environ | {"PYTHONPATH": str(report.ROOT / "src"), "TORCHDYNAMO_DISABLE": "1"}
    return subprocess.run(command, cwd=report.ROOT, env=environment, capture_output=True, text=True)


def test_a_row_of_each_suite_runs(tmp_path):
    pytest.importorskip("torch")
    names = {
        "shares": "dequantize mxfp4",
        "views": "quantize nvfp4, swizzled",
        "fused": "RMSNorm to mxfp8",
        "cliffs": "bf16 to e4m3, zero",
        "peers": "bf16 to e4m3, 1 x 4096",
        "overheads": "memory: encode",
        "small": "NumPy: f32 to e4m3",
    }
    results = tmp_path / "results.json"
    pattern = f"^({'|'.join(names.values())})$"
    finished = run("--commit", "test", "--json", results, "--match", pattern)
    assert finished.stdout.endswith(" 0 failed\n"), finished.stdout + finished.stderr
    # A busy machine misses targets, so either status may be right.
    assert finished.returncode == ("MISSED" in finished.stdout)
    rows = {row["suite"]: row for row in json.loads(results.read_text())["rows"]}
    assert {suite: row["name"] for suite, row in rows.items()} == names
    assert {"torch", "ml_dtypes"} <= rows["peers"]["peers"].keys()


def test_a_process_that_dies_is_replaced():
    process = Process()
    with pytest.raises(BrokenExecutor):
        process.call(os._exit, 1)
    assert process.call(abs, -2) == 2
    process.stop()


@pytest.fixture
def suites():
    pytest.importorskip("torch")
    from benchmarks.suites import SUITES

    return SUITES


@pytest.mark.parametrize(
    ("second", "status"),
    [
        (lambda: {"value": 1, "least": 1, "most": 1}, 0),
        (lambda: {"value": 0.84, "least": 0.85}, 1),
        (lambda: {"value": 3.1, "most": 3}, 1),
        (lambda: 1 / 0, 1),
    ],
    ids=["met", "under", "over", "broken"],
)
def test_a_missed_or_broken_row_sets_the_status_and_loses_no_other(suites, second, status, monkeypatch, tmp_path):
    rows = {"first": partial(dict, value=1), "second": second, "third": partial(dict, value=1)}
    results = tmp_path / "results.json"
    options = ["--device", "cpu", "--threads", "1", "--suite", "cliffs", "--commit", "test", "--json", str(results)]
    monkeypatch.setitem(suites, "cliffs", lambda bench: rows.items())
    monkeypatch.setattr("benchmarks.timing.copy_rate", lambda bench: 1e9)
    monkeypatch.setattr("benchmarks.timing.Bench.activate", lambda bench: None)
    monkeypatch.setattr(sys, "argv", ["benchmarks", *options])
    with pytest.raises(SystemExit) as exit:
        runpy.run_module("benchmarks")
    assert exit.value.code == status
    assert {"first", "third"} <= {row["name"] for row in json.loads(results.read_text())["rows"]}


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_no_two_rows_of_a_suite_share_a_name(suites, device, monkeypatch):
    """A row is found by its name. This also lists the GPU's rows where there is no GPU."""
    from benchmarks.timing import Bench

    monkeypatch.setattr("torch.cuda.get_device_name", lambda: "NVIDIA H100")
    for suite in suites.values():
        names = [name for name, _ in suite(Bench(device, 1, "cpu"))]
        assert len(names) == len(set(names))


@pytest.mark.parametrize("layer", ["RMSNorm", "SiLU-gate"])
@pytest.mark.parametrize("scheme", ["fp8_channel", "fp8_group"])
def test_torch_does_the_same_job_as_a_fused_kernel(suites, layer, scheme, monkeypatch):
    from benchmarks import fused_kernels

    monkeypatch.setattr("torch.compile", lambda function, **_: function)
    x = nc.cast(np.random.default_rng(0).normal(size=(8, 4096)), "bf16")
    ours = nc.dequantize(fused_kernels.ours(x, layer, scheme).call())
    scales, codes = fused_kernels.compiled_torch(x, layer, scheme)()
    theirs = (codes.float() * scales).reshape(x.shape).numpy()
    # Their float32 arithmetic differs in the last bit, which moves a rare value to the next code.
    assert np.isclose(ours, theirs, rtol=1e-5, atol=0).mean() > 0.99


def test_a_fitted_scheme_is_timed_and_its_misses_are_marked():
    pytest.importorskip("torch")
    from benchmarks import fitted
    from benchmarks.timing import Bench

    speeds = fitted.speeds(Bench("cpu", 1, "CPU", copy_rate=1e9, is_rehearsal=True), None, "q8_0")
    assert list(speeds["weights a second"]) == ["fit", "best"]
    assert list(speeds["decoding"]) == ["f32", "bf16"]
    row = {"scheme": "q4_k", "weights a second": {"fit": 99, "ggml": 10}, "decoding": {"f32": 0.8, "bf16": 0.79}}
    assert list(fitted.misses(row)) == ["fit", "bf16"]
