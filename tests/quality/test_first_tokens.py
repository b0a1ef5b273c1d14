"""The importance of a text's first token."""

import numpy as np
import pytest
import torch

import narrowcast as nc
from narrowcast._quality import calibration
from narrowcast._quality.first_tokens import first_token_importance
from narrowcast._quality.runner import Runner, chosen_device
from narrowcast._quality.statistics import Statistics
from tests.quality import models


def test_it_is_the_kl_of_noise_at_the_first_token_over_that_at_another(saved, text):
    source, generator = saved("small"), torch.Generator().manual_seed(0)
    model, runs = models.loaded(source), models.runs_of(source, text, 128, 16)
    reference, layers = models.log_probabilities(model, runs), model.model.layers

    def kl_of_noise(modules, positions):
        def add_noise(_, inputs, output):
            output[:, positions] += 0.01 * torch.randn(output[:, positions].shape, generator=generator)

        hooks = [module.register_forward_hook(add_noise) for module in modules]
        kl = models.kl(reference, models.log_probabilities(model, runs))
        for hook in hooks:
            hook.remove()
        return kl

    attention = layers[1].self_attn
    groups = {
        "1.self_attn.v_proj": [attention.q_proj, attention.k_proj, attention.v_proj],
        "1.mlp.down_proj": [layers[1].mlp.down_proj],
        "2.mlp.down_proj": [layers[2].mlp.down_proj],
    }
    expected = {
        name: 15 * kl_of_noise(each, slice(1)) / kl_of_noise(each, slice(1, None)) for name, each in groups.items()
    }
    assert expected["1.self_attn.v_proj"] > 8 * expected["1.mlp.down_proj"]
    with Runner(model, chosen_device(), torch.float32) as runner:
        found = {site.weight: each for site, each in first_token_importance(runner, list(runs)).items()}
    for name, ratio in expected.items():
        # It is rounded to a power of two.
        assert abs(np.log2(found[f"model.layers.{name}.weight"] / ratio)) < 0.75


@pytest.mark.parametrize("importance", [0, 0.125, 1024])
def test_first_tokens_count_by_their_importance_and_are_not_damped(importance):
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(32, 64, 48, generator=generator)
    inputs[:, 0] = 10 * torch.randn(48, generator=generator)
    gathered = Statistics(importance)
    gathered.add(inputs, 64)
    examples = inputs[0, 0] + torch.randn(96, 1, 48, generator=generator)
    gathered.add_firsts(examples)
    factors, note = gathered.settled
    # The 128 examples stand for 32 runs.
    firsts = torch.cat([inputs[:, 0], examples[:, 0]]).double().numpy() * (32 / 128) ** 0.5
    others = inputs[:, 1:].flatten(0, 1).double().numpy()
    squares = (others**2).sum(0)
    damping = squares * (0.15 + 48 / 2048) + 0.005 * np.median(squares) + 1e-4 * importance * (firsts**2).sum(0)
    expected = others.T @ others + importance * firsts.T @ firsts + np.diag(damping)
    expected = expected[np.ix_(factors.order, factors.order)]
    np.testing.assert_allclose(
        factors.coupling, expected / expected.diagonal()[:, None] - np.eye(48), rtol=2e-3, atol=1e-5
    )
    assert note is None and gathered.largest == inputs.abs().max()


def test_a_model_with_no_backward_pass_is_still_calibrated(saved, text, converted, monkeypatch):
    def fail(*_):
        raise RuntimeError("derivative is not implemented")

    monkeypatch.setattr(calibration, "first_token_importance", fail)
    source = saved("small")
    outputs = converted(source, "nvfp4"), converted(source, "nvfp4", calibrate=True, text=text, tokens=4096)
    assert any("backward pass failed" in warning for warning in converted.report["warnings"])
    before, after = (nc.evaluate(source, each, text=text, tokens=1024)["kl"] for each in outputs)
    assert after < 0.8 * before
