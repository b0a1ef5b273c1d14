"""Each cause gets one clear message, and nothing is written."""

import shutil
import subprocess
import sys

import pytest
import torch

import narrowcast as nc
from tests.checkpoint import models as others
from tests.gguf.models import with_config
from tests.quality.test_evaluate import command


@pytest.fixture(params=["evaluate", "calibrate"])
def run(request, tmp_path):
    def call(source, **options):
        if request.param == "evaluate":
            return nc.evaluate(source, source, **options)
        return nc.convert(source, tmp_path / "output", to="nvfp4", calibrate=True, **options)

    yield call
    assert not list(tmp_path.glob("*output*"))


def test_a_model_that_is_not_causal(run, saved, tmp_path):
    with pytest.raises(nc.CheckpointError, match=r"BertForMaskedLM model: .* only causal language models"):
        run(others.saved(tmp_path / "bert", "bert"))
    with pytest.raises(nc.CheckpointError, match="only causal language models"):
        run(shutil.copy(saved("small") / "model.safetensors", tmp_path / "lone.safetensors"))


@pytest.mark.parametrize("model_type", ["llama", "home_made"])
def test_a_models_own_code_is_never_run(run, saved, tmp_path, model_type):
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    source = with_config(
        saved("small"), tmp_path / "own", model_type=model_type, architectures=["Model"], auto_map=classes
    )
    (source / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(nc.CheckpointError, match="needs its own code"):
        run(source)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("content", ["", "Only a few words."])
def test_too_little_text(run, saved, tmp_path, content):
    (tmp_path / "short.txt").write_text(content)
    with pytest.raises(ValueError, match="too little text"):
        run(saved("small"), text=tmp_path / "short.txt")


def test_a_full_gpu(saved, monkeypatch, capsys):
    def fail(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr("narrowcast._quality.runner.Runner.__enter__", fail)
    status, _, errors = command(capsys, "evaluate", saved("small"), saved("small"))
    assert status == 1 and "error: the GPU is out of memory" in errors


def test_too_few_tokens(saved, tmp_path):
    with pytest.raises(ValueError, match="too little text"):
        nc.convert(saved("small"), tmp_path / "output", to="nvfp4", calibrate=True, tokens=31)


@pytest.mark.parametrize("missing", ["torch", "transformers"])
@pytest.mark.parametrize(
    "words", [["evaluate", "a/b", "a/b"], ["convert", "a/b", "out", "--to", "nvfp4", "--bits", "5"]]
)
def test_a_missing_extra(tmp_path, missing, words):
    script = f"import sys; sys.modules[{missing!r}] = None; from narrowcast._cli import main; main()"
    result = subprocess.run([sys.executable, "-c", script, *words], capture_output=True, text=True, cwd=tmp_path)
    assert result.returncode == 1 and result.stderr.count("\n") == 1
    assert "pip install 'narrowcast[calibrate]'" in result.stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"text": "some.txt"}, "add --calibrate"),
        ({"calibrate": True, "imatrix": "some.dat"}, "measures the importance itself"),
        ({"calibrate": True, "rule": "amax"}, "leave out --rule amax"),
        ({"calibrate": True, "to": "e4m3"}, "applies only to a scheme"),
        ({"calibrate": True, "tokens": 0}, "tokens must be"),
        ({"bits": float("nan")}, "positive and finite"),
        ({"bits": "5"}, "must be a number"),
    ],
)
def test_options_that_do_not_go_together(tmp_path, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        nc.convert(tmp_path / "absent", tmp_path / "output", **{"to": "nvfp4", **options})


@pytest.mark.parametrize(
    ("key", "value", "cause"), [("hidden_act", "SILU", "SILU"), ("vocab_size", "768", "vocab_size")]
)
def test_a_setting_that_transformers_refuses(run, saved, tmp_path, key, value, cause):
    source = with_config(saved("small"), tmp_path / "source", **{key: value})
    with pytest.raises(nc.CheckpointError, match=f"config that transformers cannot use.*{cause}"):
        run(source, tokens=64)
    assert not (tmp_path / "output").exists()
