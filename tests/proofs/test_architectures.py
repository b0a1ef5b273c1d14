"""A dozen architectures through the check in proofs/architectures, and that the check can fail."""

import json
import os
import subprocess
import sys
import time

import pytest

import narrowcast as nc
from proofs.architectures import CASES, SCHEMES, outcomes
from proofs.commands import ROOT

torch = pytest.importorskip("torch")
safetensors = pytest.importorskip("safetensors.torch")
pytest.importorskip("transformers")
pytest.importorskip("compressed_tensors")
pytest.importorskip("resource", reason="this system cannot fork")

from proofs.architectures import building, checking, running, workers  # noqa: E402 (these import torch)

DOZEN = {
    "llama": ["text"],
    "gemma3": ["image"],
    "qwen3_vl": ["image"],
    "qwen3_moe": ["text"],
    "whisper": ["audio"],
    "t5": ["text"],
    "bert": ["text"],
    "deepseek_v3": ["text"],
    "gpt_oss": ["text"],
    "qwen3_next": ["text"],
    "voxtral": ["audio"],
    "wav2vec2": ["audio"],
}


def proofs(*arguments):
    command = [sys.executable, "-m", "proofs", "architectures", *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": str(ROOT / "src")}
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


def test_a_dozen_architectures_have_no_silent_failure(tmp_path):
    results = tmp_path / "results.json"
    done = proofs(*(f"--only={name}" for name in DOZEN), "--cache", tmp_path / "cache", "--results", results)
    assert done.returncode == 0, done.stdout + done.stderr
    assert str(tmp_path) not in results.read_text()
    records = json.loads(results.read_text())["architectures"]
    assert {name: record.get("inputs") for name, record in records.items()} == DOZEN
    assert {name for name, record in records.items() if not record["generates"]} == {"bert", "wav2vec2"}
    for name, record in records.items():
        assert list(record["schemes"]) == list(CASES)
        # A report that gave up on every model would have no silent failure either.
        assert record["schemes"]["fp8_channel"] == {"outcome": outcomes.MATCHES}, name
    for name in ("llama", "gemma3", "qwen3_vl", "whisper", "t5", "bert"):
        assert {records[name]["schemes"][scheme]["outcome"] for scheme in SCHEMES} == {outcomes.MATCHES}, name


@pytest.fixture(scope="module")
def checker_of(tmp_path_factory):
    def checker(model_type):
        tiny = building.TinyModel(tmp_path_factory.getbasetemp() / "tiny" / model_type)
        if not tiny.is_built():
            building.build(model_type, tiny)
        return checking.Checker(tiny)

    return checker


def rewrite(folder, change):
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in safetensors.load_file(path).items()}
    change(tensors)
    safetensors.save_file(tensors, path, metadata={"format": "pt"})


LAYER = "model.layers.1.mlp.down_proj"


def double_one_scale(tensors):
    scales = tensors[f"{LAYER}.weight_scale"]
    scales[-1, -1] = 2 * scales[-1, -1].float()


@pytest.mark.parametrize("scheme", SCHEMES)
def test_one_wrong_scale_is_caught(tmp_path, checker_of, scheme):
    checker, output = checker_of("llama"), tmp_path / "output"
    nc.convert(checker.tiny.checkpoint, output, to=scheme)
    reference = checker.reference(output, tmp_path / "decoded")
    assert checker.fault(checker.line(output), reference) is None
    rewrite(output, double_one_scale)
    assert checker.fault(checker.line(output), reference).startswith(f"different weights: {LAYER}.weight ")


def test_a_weight_that_transformers_makes_up_or_drops_is_caught(tmp_path, checker_of):
    checker, output = checker_of("llama"), tmp_path / "output"
    nc.convert(checker.tiny.checkpoint, output, to="fp8_channel")
    reference = checker.reference(output, tmp_path / "decoded")
    rewrite(output, lambda tensors: tensors.update(stray=tensors.pop("model.norm.weight")))
    assert checker.fault(checker.line(output), reference) == "missing model.norm.weight; unexpected stray"


def test_right_weights_with_other_results_are_caught(tmp_path, checker_of):
    checker, output = checker_of("llama"), tmp_path / "output"
    nc.convert(checker.tiny.checkpoint, output, to="fp8_channel")
    reference = checker.reference(output, tmp_path / "decoded")
    line = checker.line(output) + "; model.model.norm.variance_epsilon = 1.0"
    assert checker.fault(line, reference).startswith("different results: forward on text")


def test_a_fault_that_the_decoded_copy_shares_is_caught(tmp_path, checker_of):
    checker, output = checker_of("llama"), tmp_path / "output"
    nc.convert(checker.tiny.checkpoint, output, to="fp8_channel")
    rewrite(output, lambda tensors: tensors[f"{LAYER}.weight_scale"].mul_(2))
    with pytest.raises(running.Mismatch, match=f"far from the source, with different weights: {LAYER}.weight "):
        checker.reference(output, tmp_path / "decoded")


@pytest.mark.parametrize(
    ("model_type", "loads", "expected"),
    [
        ("llama", True, outcomes.MATCHES),
        ("llama", None, outcomes.MATCHES),
        ("llama", False, outcomes.FALSE_ALARM),
        # transformers loses the tensor scale of NVFP4 experts, and raises nothing.
        ("qwen3_moe", True, outcomes.SILENT_FAILURE),
        ("qwen3_moe", None, outcomes.SILENT_FAILURE),
        ("qwen3_moe", False, outcomes.WARNED),
    ],
)
def test_the_outcome_holds_the_report_to_its_word(monkeypatch, checker_of, model_type, loads, expected):
    checker, convert = checker_of(model_type), nc.convert

    def convert_with_a_claim(source, output, to):
        convert(source, output, to=to, only=() if to == "bf16" else "*_proj.weight")
        lines = {} if loads is False else {"transformers": checker.line(output)}
        return {"runtimes": {"transformers": {"loads": loads, "reason": "a claim"}}, "load_lines": lines}

    monkeypatch.setattr(nc, "convert", convert_with_a_claim)
    result = checker.check("nvfp4")
    assert result["outcome"] == expected, result
    if expected == outcomes.SILENT_FAILURE:
        assert result["reason"].startswith("different weights: model.layers.0.mlp.experts.")
    records = {model_type: {"schemes": {"nvfp4": result}}}
    assert outcomes.failing(records) == ([model_type] if expected == outcomes.SILENT_FAILURE else [])


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_crash_or_a_hang_costs_only_its_own_result(monkeypatch):
    monkeypatch.setattr(workers, "SECONDS", 1)
    work = {"crash": lambda: os._exit(3), "hang": lambda: time.sleep(30), "sound": lambda: 7}
    results = dict(workers.each_in_a_process(lambda name: work[name](), work, jobs=2))
    assert results == {"crash": "its process ended with status 3", "hang": "it took more than 1 s", "sound": 7}


def test_the_other_checks_do_not_import_transformers():
    script = "import sys, proofs.__main__; assert 'transformers' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)
