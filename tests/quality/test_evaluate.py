"""`evaluate`, beside transformers' own forward pass."""

import json
import shutil

import pytest
import torch

import narrowcast as nc
from narrowcast._cli import main
from narrowcast._quality import comparing
from tests.quality import models


def command(capsys, *arguments):
    with pytest.raises(SystemExit) as stopped:
        main(list(map(str, arguments)))
    return stopped.value.code, *capsys.readouterr()


@pytest.mark.parametrize(
    ("name", "to", "options"),
    [("small", "nvfp4", {}), ("gpt2", "q4_0", {}), ("mixtral", "int4_group", {"layout": "gptq"})],
)
def test_its_figures(saved, text, converted, name, to, options):
    source, length = saved(name), 512 if name == "mixtral" else 64
    output = converted(source, to, **options)
    runs = models.runs_of(source, text, 1024 // length, length)
    a, b = (models.log_probabilities(models.loaded(each), runs) for each in (source, converted(output, "f32")))
    result = nc.evaluate(source, output, text=text, tokens=1024)
    assert list(result) == ["kl", "kl_error", "top1_agreement", "perplexity_a", "perplexity_b", "tokens", "warnings"]
    assert result["tokens"] == 1024
    assert result["kl"] == pytest.approx(models.kl(a, b), rel=2e-3)
    assert result["top1_agreement"] == pytest.approx(float((a.argmax(-1) == b.argmax(-1)).double().mean()), abs=0.003)
    for key, logs in (("perplexity_a", a), ("perplexity_b", b)):
        assert result[key] == pytest.approx(float((-logs.gather(2, runs[:, 1:, None]).mean()).exp()), rel=1e-3)
    stretches = (a.exp() * (a - b)).sum(-1).reshape(32, -1).mean(1)
    assert result["kl_error"] == pytest.approx(float(stretches.std() / 32**0.5), rel=0.02)


def test_a_model_beside_itself_on_its_own_text(saved):
    result = nc.evaluate(saved("small"), saved("small"), tokens=100)
    assert (result["kl"], result["top1_agreement"], result["tokens"]) == (0, 1, 100)
    assert result == nc.evaluate(saved("small"), saved("small"), tokens=100)


@pytest.mark.parametrize("name", ["llama", "gemma3", "qwen3_moe"])
def test_gguf_on_either_side(saved, text, tmp_path, converted, name):
    source, wide, narrow = saved(name), tmp_path / "wide.gguf", tmp_path / "narrow.gguf"
    nc.convert(source, wide, to="f32")
    nc.convert(source, narrow, to="q4_0")
    expected = nc.evaluate(source, converted(narrow, "f32"), text=text, tokens=128)["kl"]
    assert expected > 1e-3
    for reference in (source, wide):
        assert nc.evaluate(reference, narrow, text=text, tokens=128)["kl"] == pytest.approx(expected, rel=1e-3)


def test_a_lone_file_takes_the_other_models_config(saved, text, tmp_path, converted):
    source, lone = saved("small"), tmp_path / "lone.safetensors"
    nc.convert(source / "model.safetensors", lone, to="mxfp4")
    folder = converted(source, "mxfp4")
    assert nc.evaluate(source, lone, text=text, tokens=128) == nc.evaluate(source, folder, text=text, tokens=128)
    assert nc.evaluate(lone, source, text=text, tokens=128) == nc.evaluate(folder, source, text=text, tokens=128)


def test_each_layers_cost_is_near_the_kl_of_changing_it_alone(saved, text, converted, tmp_path, capsys):
    pytest.importorskip("matplotlib")
    source, plot = saved("small"), tmp_path / "costs.png"
    output = converted(source, "mxfp6_e2m3")
    status, printed, progress = command(
        capsys, "evaluate", source, output, "--text", text, "--tokens", 2048, "--json", "--plot", plot
    )
    assert status == 0 and plot.read_bytes().startswith(b"\x89PNG")
    assert "Comparing predictions: 2048 of 2048" in progress
    costs, model = json.loads(printed)["layers"], models.loaded(source)
    changed, runs = models.loaded(converted(output, "f32")).state_dict(), models.runs_of(source, text, 32, 64)
    reference = models.log_probabilities(model, runs)
    assert len(costs) == 21
    ratios = []
    for name, cost in costs.items():
        alone = torch.func.functional_call(model, {name: changed[name]}, runs[:, :-1]).logits.double().log_softmax(-1)
        ratios.append(cost / models.kl(reference, alone))
    # From 32 runs, each estimate has a standard error of a quarter.
    assert min(ratios) > 0.4 and max(ratios) < 2 and 0.85 < sum(ratios) / len(ratios) < 1.15


def test_costs_from_few_runs_are_near_those_from_many(saved, text, converted):
    source = saved("llama")
    output = converted(source, "nvfp4")
    few, many = (comparing.compare_models(source, output, text, tokens, True)["layers"] for tokens in (512, 4096))
    # No attention follows these, so cutting a run up leaves nothing out.
    ratios = [few[name] / many[name] for name in many if "layers.1.mlp" in name]
    assert len(ratios) == 3 and min(ratios) > 0.5 and max(ratios) < 2


def test_its_text_is_not_that_of_calibration(saved, converted, monkeypatch):
    from narrowcast._quality import calibration, sampling

    texts = []

    def recording(*arguments):
        texts.append(torch.stack(sampling.sampled_runs(*arguments)))
        return list(texts[-1])

    for module in (calibration, comparing):
        monkeypatch.setattr(module, "sampled_runs", recording)
    nc.evaluate(saved("small"), converted(saved("small"), "nvfp4", calibrate=True, tokens=256), tokens=256)
    assert (texts[0] == texts[1]).double().mean() < 0.2


@pytest.mark.filterwarnings("error::FutureWarning:transformers", "error::FutureWarning:torch.nn")
@pytest.mark.parametrize("name", ["small", "gpt2", "bloom", "gemma3", "mamba"])
def test_sampled_text_is_as_surprising_as_the_model_expects(saved, name):
    from narrowcast._checkpoint.sources.opening import open_model
    from narrowcast._quality.language_model import LanguageModel
    from narrowcast._quality.runner import Runner, chosen_device
    from narrowcast._quality.sampling import sampled_runs

    model = LanguageModel(open_model(saved(name)))
    with Runner(model.load(), chosen_device(), torch.float32) as runner:
        runs = torch.stack(sampled_runs(model, runner, 1024, 0))
    logs = models.log_probabilities(models.loaded(saved(name)), runs)[:, 1:]
    excess = (logs.exp() * logs).sum(-1) - logs.gather(2, runs[:, 2:, None])[..., 0]
    assert abs(excess.mean()) < 4 * excess.std() / excess.numel() ** 0.5
    # Tokens that were drawn with no regard to the model would be found out.
    assert ((logs.exp() * logs).sum(-1) - logs.mean(-1)).mean() > 8 * excess.std() / excess.numel() ** 0.5


def test_the_command_prints_a_summary_and_warns_of_a_short_text(saved, text, converted, capsys):
    output = converted(saved("small"), "nvfp4")
    status, printed, errors = command(capsys, "evaluate", saved("small"), output, "--text", text, "--tokens", 10**6)
    assert status == 0 and "KL divergence:" in printed and "of the 1000000 tokens that were asked for" in errors


def test_it_says_that_activations_are_left_wide(saved, converted):
    output = converted(saved("small"), "fp8", runtime="vllm")
    (warning,) = nc.evaluate(saved("small"), output, tokens=8)["warnings"]
    assert "weights alone" in warning


def test_runs_fit_the_shorter_context(saved, text, tmp_path, monkeypatch):
    monkeypatch.setitem(models.MODELS, "short", ("gpt2", {**models.MODELS["gpt2"][1], "n_positions": 16}))
    assert nc.evaluate(saved("gpt2"), models.save("short", tmp_path / "short"), text=text, tokens=100)["tokens"] == 100


def test_refusals(saved, text, tmp_path):
    source = saved("small")
    wider = models.save("small", tmp_path / "wider", lambda model: model.resize_token_embeddings(2000))
    with pytest.raises(nc.CheckpointError, match="must share one"):
        nc.evaluate(source, wider)
    with pytest.raises(nc.CheckpointError, match="has another tokenizer"):
        nc.evaluate(source, saved("llama"))
    narrower = models.save("small", tmp_path / "narrower", lambda model: model.resize_token_embeddings(64))
    with pytest.raises(nc.CheckpointError, match="and a vocabulary of 64"):
        nc.evaluate(narrower, narrower, text=text)
    broken = models.save("small", tmp_path / "broken", lambda model: model.model.norm.weight.fill_(torch.nan))
    with pytest.raises(nc.CheckpointError, match="broken predicts NaN"):
        nc.evaluate(source, broken, text=text, tokens=64)
    with pytest.raises(nc.CheckpointError, match="cannot write text"):
        nc.evaluate(broken, source, tokens=64)
    bare = shutil.copytree(source, tmp_path / "bare", ignore=shutil.ignore_patterns("token*", "vocab*"))
    with pytest.raises(nc.CheckpointError, match="has no tokenizer"):
        nc.evaluate(bare, bare, text=text)
    assert nc.evaluate(bare, bare, tokens=64)["kl"] == 0
    (tmp_path / "latin.txt").write_bytes(b"caf\xe9 " * 500)
    with pytest.raises(ValueError, match="must be UTF-8"):
        nc.evaluate(source, source, text=tmp_path / "latin.txt")
