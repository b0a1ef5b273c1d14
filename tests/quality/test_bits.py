"""`--bits`."""

import pytest
import torch

import narrowcast as nc
from narrowcast._quality import runner
from tests.checkpoint import files
from tests.checkpoint.models import assert_loads_as_we_decode
from tests.quality import models


def bits_of(output):
    """From the file itself."""
    scaled = {name: array for name, array in files.read(output).items() if "_proj." in name}
    return 8 * sum(array.nbytes for array in scaled.values()) / (3 * (5 * 128 * 128 + 2 * 64 * 128))


@pytest.mark.parametrize("is_resident", [True, False])
def test_the_bits_go_where_they_matter(text, converted, tmp_path, monkeypatch, is_resident):
    def change(model):
        # Only the second layer's feed-forward has much to say.
        for index, layer in enumerate(model.model.layers):
            layer.self_attn.o_proj.weight *= 0.05
            layer.mlp.down_proj.weight *= 4 if index == 1 else 0.05

    if not is_resident and not torch.cuda.is_available():
        pytest.skip("torch finds no CUDA device")
    monkeypatch.setattr(runner, "_RESIDENT_SHARE", 0.4 * is_resident)
    source, options = models.save("small", tmp_path / "source", change), {"text": text, "tokens": 2048}
    output = converted(source, "nvfp4", bits=5.15, **options)
    report = converted.report["calibration"]
    assert set(report["raised"]) == {f"model.layers.1.mlp.{name}_proj.weight" for name in ("gate", "up", "down")}
    assert 5 < bits_of(output) <= 5.15 and report["bits"] == pytest.approx(bits_of(output))
    assert all(converted.report["runtimes"][name]["loads"] for name in ("vllm", "sglang", "transformers"))
    assert_loads_as_we_decode(output, converted)
    alone = converted(source, "nvfp4", calibrate=True, **options)
    before, after = (nc.evaluate(source, each, text=text, tokens=1024)["kl"] for each in (alone, output))
    assert after < 0.3 * before


@pytest.mark.parametrize(
    ("to", "runtime"), [("nvfp4", "vllm"), ("int4", "sglang"), ("int4", "mlx"), ("q4_0", "llama.cpp")]
)
def test_the_runtime_loads_the_mix(saved, text, tmp_path, to, runtime):
    output, kept = (
        tmp_path / ("output.gguf" if runtime == "llama.cpp" else "output"),
        "model.layers.0.mlp.down_proj.weight",
    )
    options = {"runtime": runtime, "text": text, "tokens": 1024, "overrides": {kept: to}}
    # An embedding is never raised, and its error would hide the gain.
    options["skip"] = "*embed_tokens*"
    report = nc.convert(saved("llama"), output, to=to, bits=6, **options)
    assert report["runtimes"][runtime]["loads"] and 5.7 < report["calibration"]["bits"] <= 6
    assert report["calibration"]["raised"] and kept not in report["calibration"]["raised"]
    if runtime in ("vllm", "sglang"):
        for layer in range(2):
            assert (
                len({report["tensors"][f"model.layers.{layer}.self_attn.{each}_proj.weight"]["to"] for each in "qkv"})
                == 1
            )
    plain = tmp_path / f"plain{output.suffix}"
    nc.convert(saved("llama"), plain, to=to, calibrate=True, **options)
    before, after = (nc.evaluate(saved("llama"), each, text=text, tokens=512)["kl"] for each in (plain, output))
    assert after < 0.75 * before


@pytest.mark.parametrize("layout", [None, "modelopt"])
def test_it_works_where_no_wider_scheme_surely_keeps_every_runtime(saved, text, converted, layout):
    """SGLang has no kernel for weight-only FP8 at SmolLM2's widths, and no loader was traced for ModelOpt's mixes."""
    output = converted(saved("odd widths"), "nvfp4", layout=layout, bits=5.5, text=text, tokens=1024)
    report = converted.report
    assert report["calibration"]["raised"] and report["runtimes"]["vllm"]["loads"] is not False
    if not layout:
        assert_loads_as_we_decode(output, converted)


def test_experts_are_raised_together(saved, text, converted):
    converted(saved("mixtral"), "mxfp4", runtime="vllm", bits=7, text=text, tokens=1024)
    assert any("experts" in name for name in converted.report["calibration"]["raised"])
    for layer in range(2):
        assert (
            len(
                {
                    each["to"]
                    for name, each in converted.report["tensors"].items()
                    if f"{layer}.block_sparse_moe.experts" in name
                }
            )
            == 1
        )


@pytest.mark.parametrize(
    ("to", "bits", "message"),
    [
        ("nvfp4", 4, r"alone takes 4\.50"),
        ("nvfp4", 12, "with every layer raised"),
        ("fp8_channel", 9, "no wider scheme"),
    ],
)
def test_a_budget_out_of_reach_is_refused(saved, tmp_path, to, bits, message):
    with pytest.raises(nc.CheckpointError, match=message):
        nc.convert(saved("small"), tmp_path / "output", to=to, bits=bits, dry_run=True)
