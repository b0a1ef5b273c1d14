"""`--calibrate`."""

import json
import logging
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch

import narrowcast as nc
from narrowcast._quality import runner, statistics
from tests.checkpoint import files
from tests.checkpoint.models import assert_loads_as_we_decode
from tests.gguf import llama_cpp
from tests.gguf import models as families
from tests.quality import models
from tests.quality.test_evaluate import command

TOKENS = 4096


def structure(folder):
    return {name: (array.dtype, array.shape) for name, array in files.read(folder).items()}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(
    ("name", "to", "options"),
    [
        ("small", "nvfp4", {}),
        ("small", "uint4_affine", {"runtime": "mlx"}),
        ("small", "int4_group", {"layout": "gptq"}),
        ("small", "fp8_block", {"only": ["*_proj.weight", "lm_head.weight"]}),
        ("gpt2", "mxfp4", {"layout": "narrowcast"}),
        ("gpt_neox", "int4_group", {}),
        ("bloom", "nf4", {}),
        ("mamba", "mxfp4", {"layout": "narrowcast"}),
        ("shared keys", "nvfp4", {}),
        ("mixtral", "nvfp4", {}),
        ("stacked qwen3_moe", "mxfp4", {}),
        ("gpt_oss", "mxfp4", {"layout": "gpt-oss"}),
        ("llama4", "int4_group", {}),
        ("multimodal gemma3", "nvfp4", {}),
    ],
)
def test_the_same_files_give_a_better_model(saved, text, converted, name, to, options):
    source = saved(name)
    plain = converted(source, to, **options)
    calibrated = converted(source, to, calibrate=True, text=text, tokens=TOKENS, **options)
    report = converted.report
    quantized = [name for name, tensor in report["tensors"].items() if tensor["action"] == "quantize"]
    assert report["calibration"]["tensors"] == len([name for name in quantized if "embed_tokens" not in name])
    # A random router may starve an expert.
    assert all("experts" in name for name in report["calibration"]["fallbacks"])
    assert structure(calibrated) == structure(plain)
    assert files.config_of(calibrated) == files.config_of(plain)
    before, after = (nc.evaluate(source, each, text=text, tokens=1024)["kl"] for each in (plain, calibrated))
    assert after < 0.8 * before


@pytest.mark.parametrize(("name", "to", "by_way_of_gguf"), [("llama", "q4_k_m", False), ("qwen3_moe", "q4_0", True)])
def test_llama_cpp_runs_a_calibrated_gguf(saved, text, tmp_path, converted, name, to, by_way_of_gguf):
    source, plain, calibrated = saved(name), tmp_path / "plain.gguf", tmp_path / "calibrated.gguf"
    start = tmp_path / "wide.gguf" if by_way_of_gguf else source
    nc.convert(source, tmp_path / "wide.gguf", to="bf16")
    nc.convert(start, plain, to=to)
    assert not nc.convert(start, calibrated, to=to, calibrate=True, text=text, tokens=TOKENS)["calibration"][
        "fallbacks"
    ]
    assert calibrated.stat().st_size == plain.stat().st_size
    before, after = (nc.evaluate(source, each, text=text, tokens=1024)["kl"] for each in (plain, calibrated))
    assert after < 0.8 * before
    tokens, logits = llama_cpp.last_logits(calibrated, families.TEXT)
    expected = families.last_logits(converted(calibrated, "f32"), tokens)
    assert np.linalg.norm(logits - expected) < 0.08 * np.linalg.norm(expected)


def test_a_quantized_source(saved, text, converted):
    source = converted(saved("small"), "fp8_block")
    outputs = converted(source, "nvfp4"), converted(source, "nvfp4", calibrate=True, text=text, tokens=TOKENS)
    before, after = (nc.evaluate(source, each, text=text, tokens=1024)["kl"] for each in outputs)
    assert after < 0.8 * before
    with pytest.raises(nc.CheckpointError, match="nothing to calibrate"):
        converted(outputs[0], "nvfp4", calibrate=True)


def test_the_command_and_transformers(saved, converted, tmp_path, capsys):
    output = tmp_path / "output"
    status, printed, progress = command(
        capsys, "convert", saved("small"), output, "--to", "nvfp4", "--calibrate", "--tokens", 1024
    )
    assert status == 0 and "Calibrated 21 tensors on 1024 tokens of the model's own text" in printed
    assert "Sampling text: 64 of 64" in progress and "Calibrating layers: 3 of 3" in progress
    assert "--calibrate --tokens 1024" in (output / "README.md").read_text()
    assert json.loads((output / "narrowcast.json").read_text())["options"]["calibrate"] is True
    assert [path.name for path in tmp_path.iterdir()] == ["output"]
    assert_loads_as_we_decode(output, converted)


@pytest.mark.parametrize(("layout", "ending"), [(None, "input_global_scale"), ("modelopt", "input_scale")])
def test_input_scales(saved, text, converted, layout, ending):
    source, options = saved("small"), {"runtime": "vllm", "layout": layout, "calibrate": True, "tokens": 512}
    short = text.with_name(f"short-{ending}.txt")
    runs = models.runs_of(source, text, 8, 64)
    tokenizer = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(source)
    short.write_text(tokenizer.decode([*runs[:, :-1].flatten(), runs[-1, -1]]), encoding="utf-8")
    output = converted(source, "nvfp4", text=short, **options)
    assert converted.report["activations"] == "static" and converted.report["runtimes"]["vllm"]["loads"]
    model, largest = models.loaded(source), {}
    for name, module in model.named_modules():
        if name.endswith("_proj"):
            module.register_forward_pre_hook(lambda _, x, name=name: largest.update({name: float(x[0].abs().max())}))
    model(runs[:, :-1])
    scales = {name: array for name, array in files.read(output).items() if ".input_" in name and "norm" not in name}
    assert scales.keys() == {f"{name}.{ending}" for name in largest}
    for name, value in largest.items():
        expected = value / (448 * 6) if layout else 448 * 6 / value
        assert scales[f"{name}.{ending}"].item() == pytest.approx(expected, rel=0.05)
    without = converted(source, "nvfp4", text=short, activations="none", **options)
    assert structure(without) == structure(converted(source, "nvfp4", runtime="vllm", layout=layout))
    assert structure(output).keys() - structure(without).keys() == scales.keys()


def test_compressed_tensors_runs_the_4_bit_activations(saved, text, converted):
    from compressed_tensors.quantization import preset_name_to_scheme

    from tests.checkpoint.models import loaded

    source = saved("small")
    output = converted(source, "nvfp4", runtime="sglang", calibrate=True, text=text, tokens=TOKENS)
    (model, _, faults), runs = loaded(output), models.runs_of(source, text, 8, 64)
    assert not any(faults.values())
    found, preset = model.model.layers[0].mlp.up_proj.quantization_scheme, preset_name_to_scheme("NVFP4", ["Linear"])
    for key in ("num_bits", "type", "strategy", "group_size", "dynamic"):
        assert getattr(found.input_activations, key) == getattr(preset.input_activations, key)
    reference = models.log_probabilities(models.loaded(source), runs)
    weights_alone = models.kl(reference, models.log_probabilities(models.loaded(converted(output, "f32")), runs))
    with torch.no_grad():
        assert 1.1 * weights_alone < models.kl(reference, models.log_probabilities(model, runs)) < 8 * weights_alone


def test_an_idle_expert_and_dead_columns_are_reported(text, converted, decoded, tmp_path):
    def change(model):
        layer = model.model.layers[0]
        # The norm's output is positive in this channel, and the last expert's score is far below the others.
        model.model.embed_tokens.weight[:, 0] = 30
        layer.post_attention_layernorm.weight[0] = 1
        layer.mlp.gate.weight[:, 0] = torch.tensor([0, 0, 0, -50])
        model.model.layers[1].input_layernorm.weight[5:9] = 0

    source = models.save("mixtral", tmp_path / "source", change)
    output = converted(source, "nvfp4", runtime="vllm", calibrate=True, text=text, tokens=TOKENS)
    report, plain = converted.report, decoded(converted(source, "nvfp4", runtime="vllm"))
    fallbacks, values = report["calibration"]["fallbacks"], decoded(output)
    idle = [f"model.layers.0.block_sparse_moe.experts.3.w{number}.weight" for number in (1, 2, 3)]
    for name in idle:
        assert "too few tokens" in fallbacks[name] and np.array_equal(values[name], plain[name])
    name = "model.layers.1.self_attn.q_proj.weight"
    assert "never saw an input" in fallbacks[name]
    original = files.read(source)[name].astype(np.float32)[:, 5:9]
    assert np.linalg.norm(values[name][:, 5:9] - original) < 0.2 * np.linalg.norm(original)
    assert any("too few tokens" in warning for warning in report["warnings"])
    stored = files.read(output)
    scales = [stored[f"model.layers.0.block_sparse_moe.experts.{expert}.w2.input_global_scale"] for expert in range(4)]
    assert scales[3] == min(scales[:3])


@pytest.mark.parametrize(
    ("inputs", "is_used", "note"),
    [
        (torch.ones(4096, 64), True, None),
        (torch.eye(64)[:40], True, "singular"),
        (torch.zeros(4096, 64), False, "too few tokens"),
        (torch.full((4096, 64), torch.inf), False, "not finite"),
        (torch.full((4096, 64), 60000, dtype=torch.float16), True, None),
    ],
)
def test_hard_statistics(inputs, is_used, note):
    gathered = statistics.Statistics()
    gathered.add(inputs)
    factors, found = gathered.settled
    assert (factors is not None) == is_used and (note in found if note else found is None)


def test_cloned_experts_are_told_apart(text, converted, decoded, tmp_path):
    def change(model):
        for stack in model.model.layers[0].mlp.experts.parameters():
            stack[1:] = stack[0]

    values = decoded(converted(models.save("mixtral", tmp_path / "source", change), "mxfp4", calibrate=True, text=text))
    downs = {values[f"model.layers.0.block_sparse_moe.experts.{expert}.w2.weight"].tobytes() for expert in range(4)}
    assert len(downs) == 4


def test_a_killed_run_resumes_and_gives_the_same_file(saved, converted, tmp_path, caplog):
    source, output, options = saved("small"), tmp_path / "output", {"to": "nvfp4", "calibrate": True, "tokens": 1024}
    script = f"""if True:
        import logging, os, signal, narrowcast as nc
        class Killer(logging.Handler):
            def emit(self, record):
                if record.args == ("Calibrating layers", 2, 3):
                    os.kill(os.getpid(), signal.SIGKILL)
        logger = logging.getLogger("narrowcast.progress")
        logger.setLevel(logging.INFO)
        logger.addHandler(Killer())
        nc.convert({str(source)!r}, {str(output)!r}, **{options!r})
    """
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == -signal.SIGKILL
    assert not output.exists()
    with caplog.at_level(logging.INFO, "narrowcast.progress"):
        assert nc.convert(source, output, **options)["calibration"]["reused_layers"] == 2
    assert "Calibrating layers" in caplog.text and "Sampling" not in caplog.text
    assert contents(output) == contents(converted(source, **options))


def test_what_was_done_for_another_text_is_not_reused(saved, text, tmp_path):
    def interrupt(*_):
        raise KeyboardInterrupt

    for options, reused in (({"text": text}, 3), ({}, 0)):
        arguments = {"to": "mxfp4", "calibrate": True, "tokens": 512, "overwrite": True}
        with pytest.raises(KeyboardInterrupt):
            nc.convert(saved("small"), tmp_path / "output", text=text, progress=interrupt, **arguments)
        report = nc.convert(saved("small"), tmp_path / "output", **options, **arguments)
        assert report["calibration"]["reused_layers"] == reused


@pytest.mark.skipif(not torch.cuda.is_available(), reason="torch finds no CUDA device")
def test_a_model_that_does_not_fit_the_gpu_gives_the_same_file(converted, tmp_path, monkeypatch):
    monkeypatch.setitem(
        models.MODELS,
        "deep",
        (
            "llama",
            {**models.MODELS["small"][1], "hidden_size": 1024, "intermediate_size": 2048, "num_hidden_layers": 40},
        ),
    )
    source, peaks, outputs = models.save("deep", tmp_path / "source"), [], []
    for share in (0.4, 0):
        monkeypatch.setattr(runner, "_RESIDENT_SHARE", share)
        torch.cuda.reset_peak_memory_stats()
        outputs.append(contents(converted(source, "nvfp4", calibrate=True, tokens=256)))
        peaks.append(torch.cuda.max_memory_allocated())
        assert converted.report["calibration"]["device"] == "cuda"
    assert outputs[0] == outputs[1]
    assert peaks[0] - peaks[1] > 0.9 * (source / "model.safetensors").stat().st_size
