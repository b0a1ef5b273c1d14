"""A few unlike architectures through the check of `python -m proofs packed`, and that the check can fail."""

import pytest

from proofs.architectures.outcomes import MATCHES, SILENT_FAILURE

pytest.importorskip("torch")
pytest.importorskip("transformers")
pytest.importorskip("compressed_tensors")

from proofs.architectures import building, packed_loading


def outcomes(model_type, folder):
    tiny = building.TinyModel(folder)
    building.build(model_type, tiny)
    return list(packed_loading.check(tiny).values())


@pytest.mark.parametrize("model_type", ["deepseek_v3", "gemma3", "mamba", "rwkv"])
def test_it_matches_the_decoded_model(model_type, tmp_path):
    assert outcomes(model_type, tmp_path) == [{"outcome": MATCHES}] * len(packed_loading.CASES)


def test_a_wrong_product_is_found(tmp_path, monkeypatch):
    from narrowcast._modules import layers

    monkeypatch.setattr(layers, "linear", lambda *arguments, real=layers.linear: 1.01 * real(*arguments))
    assert {result["outcome"] for result in outcomes("llama", tmp_path)} == {SILENT_FAILURE}
