"""The benchmarks of `linear` time the right product, keep going after a failure, and publish what they lose."""

import json
import os
import subprocess
import sys
from itertools import pairwise

import pytest

import narrowcast as nc
from benchmarks import recorded, report
from benchmarks.products import cases, tables
from benchmarks.products.cases import BFLOAT16, FLOAT32, GPU, NUMPY, OURS, Case
from benchmarks.products.targets import Results, model_misses

torch = pytest.importorskip("torch")

from benchmarks.products import humming_peer, measuring, operands, rotation  # noqa: E402
from benchmarks.products.reading import Reading  # noqa: E402

LAYER = "128x512"


def measure(*job):
    threads = nc.get_num_threads(), torch.get_num_threads()
    try:
        return measuring.measure(measuring.Job(list(job), rotation_bytes=2**18))
    finally:
        nc.set_num_threads(threads[0])
        torch.set_num_threads(threads[1])


def run(module, *options):
    environment = os.environ | {"PYTHONPATH": str(report.ROOT / "src")}
    command = [sys.executable, "-m", module, *options, "--commit", "test"]
    finished = subprocess.run(command, cwd=report.ROOT, env=environment, capture_output=True, text=True)
    # A busy machine misses targets, so either status may be right.
    assert finished.returncode == ("MISSED" in finished.stdout), finished.stdout + finished.stderr


@pytest.fixture
def results_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(recorded, "FOLDER", tmp_path)
    (tmp_path / "products").mkdir()
    return tmp_path / "products"


@pytest.mark.parametrize(
    ("contender", "scheme", "x"),
    [
        (OURS, "nvfp4", BFLOAT16),
        (OURS, "fp8_tensor", NUMPY),
        (cases.WIDE, None, NUMPY),
        (cases.WIDE, None, BFLOAT16),
        (cases.TORCH_INT4, "int4_group_bf16", BFLOAT16),
        (cases.READING, "nvfp4", FLOAT32),
    ],
)
def test_a_contender_passes_its_check(contender, scheme, x):
    (figures,) = measure(Case(contender, scheme, LAYER, x, torch.get_num_threads(), 3))
    assert "seconds" in figures, figures


@pytest.mark.parametrize(
    "spoil",
    [lambda y: y.roll(1, -1), lambda y: y * 1.05, lambda y: y * float("nan"), lambda y: y[:1]],
    ids=["shifted", "scaled", "NaN", "short"],
)
def test_a_wrong_product_gets_no_time_and_loses_no_other_case(spoil, monkeypatch):
    linear = nc.linear
    monkeypatch.setattr(nc, "linear", lambda x, weight: spoil(linear(x, weight)) if len(x) == 2 else linear(x, weight))
    wrong, right = measure(*(Case(OURS, "nvfp4", LAYER, FLOAT32, 1, rows) for rows in (2, 1)))
    assert "seconds" not in wrong
    assert "ValueError: the result" in wrong["failure"]
    assert "seconds" in right


def test_a_read_that_misses_a_word_is_refused():
    reading = Reading(operands.weight_of(Case(cases.READING, "mxfp4", LAYER, FLOAT32, 1, 1)), [])
    words = reading.arrays["words"].clone()
    reading.check(reading.bind({"words": words}, None)())
    words[5000] += 1
    with pytest.raises(ValueError, match="not every word"):
        reading.check(reading.bind({"words": words}, None)())


def test_the_copies_are_equal_apart_and_as_large_as_asked():
    arrays = {"codes": torch.randint(256, (64, 100), dtype=torch.uint8), "scale": torch.tensor(0.5)}
    copies = rotation.copies_of(arrays, 2**20)
    assert all(torch.equal(copy[name], arrays[name]) for copy in copies for name in arrays)
    spans = sorted((part.data_ptr(), part.data_ptr() + part.nbytes) for copy in copies for part in copy.values())
    assert all(end <= start for (_, end), (start, _) in pairwise(spans))
    assert sum(end - start for start, end in spans) >= 2**20


@pytest.mark.parametrize("scheme", ["int4_group", "int8_channel", "mxint8"])
def test_humming_is_given_the_same_integers(scheme):
    """Its integers are unsigned, with half their range as the zero."""
    weight = nc.quantize(torch.randn(8, 256), scheme)
    tensors, bits = humming_peer.checkpoint_tensors(weight), weight.scheme.element.bits
    integers = nc.unpack(tensors["weight"].view(torch.uint8), bits).float() - 2 ** (bits - 1)
    scales = tensors["weight_scale"].float()
    assert torch.equal(integers * scales.repeat_interleave(256 // scales.shape[1], 1), nc.dequantize(weight))


def made_up_rows(device, our_seconds):
    """Every case of a suite. Each rival takes one second."""
    ours = list(cases.our_cases(device, [1, 16]))
    rivals = {rival for case in ours for rival in cases.rivals(case).values()}
    return [case._asdict() | {"seconds": our_seconds if case.contender == OURS else 1} for case in (*ours, *rivals)]


@pytest.mark.parametrize(
    ("scheme", "layer", "threads", "rows", "targets"),
    [
        ("nvfp4", "14336x4096", GPU, 16, {"Humming": 1.3, "wide": 2.2}),
        ("mxfp4", "4096x4096", GPU, 1, {"Humming": 1}),
        ("mxfp8", "4096x14336", GPU, 8, {"Humming": 1}),
        ("nvfp4", "4096x4096", GPU, 64, {"Humming": 1 / 1.1}),
        ("mxfp8", "4096x4096", GPU, 4096, {"wide": 1 / 1.2}),
        ("nvfp4", "256x256", GPU, 1, {"wide": 1 / 1.5}),
        ("mxfp4", "4096x4096", 1, 1, {"reading": 0.55, "torch int4": 1, "ggml": 1.5, "ggml repacked": 1.5}),
        ("mxfp8", "4096x4096", 16, 1, {"reading": 0.8}),
        ("nvfp4", "4096x4096", 16, 512, {"wide": 1 / 1.2}),
    ],
)
def test_each_target_has_its_rival_timed(scheme, layer, threads, rows, targets):
    device, x = ("gpu", BFLOAT16) if threads == GPU else ("cpu", FLOAT32)
    comparisons = Results(made_up_rows(device, 2)).comparisons(Case(OURS, scheme, layer, x, threads, rows))
    assert {name: least for name, (_, least) in comparisons.items() if least} == targets
    assert {speed for speed, _ in comparisons.values()} == {0.5}


@pytest.mark.parametrize("device", ["gpu", "cpu"])
@pytest.mark.parametrize("our_seconds", [0.25, 4])
def test_the_tables_mark_every_miss(device, our_seconds, results_folder):
    rows = made_up_rows(device, our_seconds)
    recorded.write(results_folder / f"{device}.json", {}, rows)
    sections = [getattr(tables, name) for name in dir(tables) if name.startswith(("linear_gpu", "linear_cpu"))]
    text = "\n".join(section() for section in [*sections, tables.linear_small_calls])
    results = Results(rows)
    misses = sum(comparison.is_missed for ours in results.ours for comparison in results.comparisons(ours).values())
    assert text.count(tables.MISSED) == misses
    assert ("**0.25**" in text) == (misses > 0) == (our_seconds == 4)


@pytest.mark.parametrize(("speed", "memory", "misses"), [(11, 110, []), (9, 110, ["speed"]), (11, 111, ["memory"])])
def test_the_models_targets(speed, memory, misses):
    wide = [{"weights": name, "threads": 2, "tokens a second": rate} for name, rate in [("float32", 10), ("bf16", 5)]]
    packed = {"weights": "nvfp4", "dtype": "bfloat16", "threads": 2, "tokens a second": speed}
    packed |= {"tensor bytes": memory, "file bytes": 100}
    assert list(model_misses(packed, [*wide, packed])) == misses


def test_the_command_writes_what_the_tables_read(results_folder):
    options = ["--schemes", "mxfp8", "--layers", "4096x4096", "--rows", "1", "--threads", "1", "--rotation", "1"]
    run("benchmarks.products", "cpu", *options, "--without", "wide", "--json", results_folder / "cpu.json")
    rows = json.loads((results_folder / "cpu.json").read_text())["rows"]
    assert [row["contender"] for row in rows if "seconds" in row] == [OURS, cases.READING]
    assert "%" in tables.linear_cpu_reading()


def test_a_packed_model_is_timed_and_weighed(tmp_path):
    transformers = pytest.importorskip("transformers")
    from benchmarks.processes import Process
    from benchmarks.products import generation

    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, **sizes))
    model.bfloat16().save_pretrained(tmp_path / "wide")
    nc.convert(tmp_path / "wide", tmp_path / "packed", to="nvfp4")
    process = Process()
    figures, logits = process.call(generation.measure, generation.Variant(tmp_path / "packed", True, "bfloat16", 1, 2))
    process.stop()
    file_bytes = (tmp_path / "packed" / "model.safetensors").stat().st_size
    assert figures["tensor bytes"] == pytest.approx(file_bytes, rel=0.1)
    assert logits.shape == (64,)
