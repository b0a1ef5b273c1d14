"""A checkpoint that is exported as the training guide says decodes to the weights that the model trained on."""

import re
import runpy
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import narrowcast as nc
from tests import oracle

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
load_file = pytest.importorskip("safetensors.torch").load_file
ROOT = Path(__file__).parents[2]


def as_bytes(tensor):
    return tensor.view(torch.uint8).numpy()


def test_the_example_learns_and_exports_what_it_trained(request, tmp_path):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    example = runpy.run_path(str(ROOT / "examples" / "quantization_aware_training.py"))
    losses, stored_loss, rounded_loss = example["main"]()
    assert np.mean(losses[-10:]) < losses[0] / 20
    assert stored_loss < rounded_loss

    model, inputs = example["network"](example["QuantizedLinear"]), torch.randn(512, 32)
    example["train"](model, inputs, inputs[:, :4])
    served = example["load"](example["export"](model, tmp_path))
    assert torch.equal(served(inputs), model(inputs))
    for layer in (0, 2):
        expected = oracle.dequantize(oracle.quantize(model[layer].weight.detach().numpy(), "mxfp4"))
        oracle.assert_same(served[layer].weight.detach().numpy(), expected)


def test_the_guide_exports_the_codes_and_scales_that_it_trained(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page, guide = (ROOT / "docs/guides/train.md").read_text(encoding="utf-8"), {}
    exec("\n".join(re.findall(r"^```python\n(.*?)^```", page, re.MULTILINE | re.DOTALL)), guide)
    stored, wide = load_file("trained-nvfp4/model.safetensors"), guide["model"].state_dict()
    trained = guide["fake_quantized"](guide["model"])
    assert set(trained) == {name.removesuffix("_packed") for name in stored if name.endswith("_packed")}
    for name, values in trained.items():
        tensor_scale = float(1 / stored[f"{name}_global_scale"])
        expected = oracle.quantize(wide[name].numpy(), "nvfp4", tensor_scale=tensor_scale)
        oracle.assert_same(as_bytes(stored[f"{name}_packed"]), expected.data)
        oracle.assert_same(as_bytes(stored[f"{name}_scale"]), expected.scales)
        oracle.assert_same(values.detach().numpy(), oracle.dequantize(expected))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("target", "rule"),
    [("mxfp4", "floor"), ("mxfp8", "best"), ("fp8_channel", "amax"), ("fp8_block", "amax"), ("int4_group", "best")],
)
def test_other_schemes_export_bit_for_bit(target, rule, dtype, tmp_path):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=96, hidden_size=128, intermediate_size=256, num_hidden_layers=1, num_attention_heads=4
    )
    model = transformers.LlamaForCausalLM(config).to(getattr(torch, dtype))
    model.save_pretrained(tmp_path / "trained")
    nc.convert(tmp_path / "trained", tmp_path / "exported", to=target, rule=rule)
    nc.convert(tmp_path / "exported", tmp_path / "decoded", to=dtype)
    decoded, scheme = load_file(tmp_path / "decoded/model.safetensors"), nc.get_scheme(target)
    if scheme.scale.name == "float32":
        scheme = nc.Scheme(scheme.element, scheme.block, dtype)
    matrices = {name: weight for name, weight in model.state_dict().items() if "_proj" in name}
    assert len(matrices) == 7
    for name, weight in matrices.items():
        oracle.assert_same(as_bytes(decoded[name]), as_bytes(nc.fake_quantize(weight, scheme, rule=rule)))
