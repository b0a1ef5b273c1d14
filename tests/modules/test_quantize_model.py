"""`quantize_model`, against the same model with the oracle's values in its wide weights."""

import copy
import pickle

import pytest

from tests.checkpoint.models import MOE, SMALL, TOKENS, tiny
from tests.frameworks.compiling import DEVICES
from tests.modules.checks import assert_near, forbid_decoding, held_bytes, oracle_values, state_bytes

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from narrowcast.torch import Linear, quantize_model  # noqa: E402 (this imports torch)

nn = torch.nn


def network():
    torch.manual_seed(0)
    inner = nn.Sequential(nn.Linear(40, 32, bias=False), nn.ReLU())
    return nn.Sequential(nn.Linear(32, 40), nn.LayerNorm(40), inner, nn.Linear(32, 32))


@torch.no_grad()
def rounded(model, scheme, *endings, transposed=False, **options):
    """A copy, in which each matrix of the parameters with these endings has the oracle's values."""
    model = copy.deepcopy(model)
    for name, weight in model.named_parameters():
        if name.endswith(endings) and weight.ndim > 1:
            for matrix in weight.view(-1, *weight.shape[-2:]):
                matrix = matrix.T if transposed else matrix
                matrix.copy_(oracle_values(matrix, scheme, **options))
    return model


def packed_layers(model):
    return [name for name, module in model.named_modules() if isinstance(module, Linear)]


@DEVICES
@pytest.mark.parametrize(("scheme", "rule"), [("nvfp4", None), ("mxfp4", "ceil"), ("int4_group", "best")])
def test_every_linear_layer_is_packed(backend, scheme, rule):
    model = network().to(backend.device).eval()
    expected, bias = rounded(model, scheme, "weight", rule=rule), model[0].bias
    assert quantize_model(model, scheme, rule=rule) is model
    assert packed_layers(model) == ["0", "2.0", "3"]
    assert model[0].bias is bias and not model[0].training
    assert torch.equal(model[2][0].weight, expected[2][0].weight)
    x = torch.randn(3, 32, device=backend.device)
    assert_near(model(x), expected(x))


@pytest.mark.parametrize(
    ("skip", "packed"),
    [("0.weight", ["2.0", "3"]), ("0", ["2.0", "3"]), ("*0.weight", ["3"]), (iter(["2.*", "3"]), ["0"])],
)
def test_skip_matches_a_weight_or_its_module(skip, packed):
    assert packed_layers(quantize_model(network(), "mxfp4", skip=skip)) == packed


def test_a_glob_that_matches_nothing_is_warned_of():
    with pytest.warns(UserWarning, match="weight matches no weight"):
        assert len(packed_layers(quantize_model(network(), "mxfp4", skip="weight"))) == 3


def test_a_second_call_packs_what_the_first_skipped():
    model = quantize_model(quantize_model(network(), "mxfp4", skip="3"), "mxfp8")
    assert [model[index].quantized.scheme.element.bits for index in (0, 3)] == [4, 8]


@DEVICES
def test_shared_modules_and_tied_weights_stay_so(backend):
    twice, tied = nn.Linear(32, 32), nn.Linear(32, 32)
    tied.weight = twice.weight
    model = nn.Sequential(twice, twice, tied)
    expected = rounded(model, "nvfp4", "weight").to(backend.device)
    quantize_model(model, "nvfp4")
    for each in (model, copy.deepcopy(model)):
        each.to(backend.device)
        x = torch.randn(3, 32, device=backend.device)
        assert_near(each(x), expected(x))
        assert each[0] is each[1] and each[0].weight_data is each[2].weight_data
        assert each.to("meta")[0].weight_data is each[2].weight_data


def test_hooks_survive():
    model, calls = network(), []
    handle = model[0].register_forward_hook(lambda *_: calls.append(1))
    quantize_model(model, "mxfp4")(torch.ones(32))
    handle.remove()
    model(torch.ones(32))
    assert calls == [1]


def test_a_weight_that_is_tied_to_a_wide_one_stays_wide():
    model = quantize_model(tiny("llama"), "nvfp4")
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert len(packed_layers(model)) == 7


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class ByHand(nn.Linear):
    def forward(self, x):
        return x @ self.weight.T + self.bias


def test_a_subclass_keeps_its_forward(monkeypatch):
    model, x = nn.Sequential(Doubled(32, 32), ByHand(32, 8)), torch.randn(3, 32)
    expected = rounded(model, "nvfp4", "weight")(x)
    forbid_decoding(monkeypatch)
    quantize_model(model, "nvfp4")
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert isinstance(each[0], Doubled) and packed_layers(each) == ["0", "1"]
        assert_near(each(x), expected)


@pytest.mark.parametrize("training", [False, True])
def test_an_owner_may_read_the_weight_of_its_layer(training):
    """MultiheadAttention never calls `out_proj`, and in evaluation this layer has a fused path for all its weights."""
    model = nn.TransformerEncoderLayer(32, 2, 64, dropout=0, batch_first=True).train(training)
    expected, x = rounded(model, "mxfp4", ".weight"), torch.randn(2, 3, 32, requires_grad=training)
    assert packed_layers(quantize_model(model, "mxfp4")) == ["self_attn.out_proj", "linear1", "linear2"]
    with torch.set_grad_enabled(training):
        assert_near(model(x), expected(x))
    if training:
        assert_near(*(torch.autograd.grad(each(x)[..., 0].sum(), x)[0] for each in (model, expected)))


def test_weights_that_are_computed_or_not_there_yet_are_left_alone():
    model = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(32, 32)), nn.LazyLinear(4))
    with pytest.warns(UserWarning, match="no weight to quantize"):
        assert not packed_layers(quantize_model(model, "mxfp4"))


def test_a_model_on_the_meta_device_takes_a_saved_state():
    model, x = quantize_model(network(), "nvfp4"), torch.randn(32)
    with torch.device("meta"):
        skeleton = quantize_model(network(), "nvfp4")
    skeleton.load_state_dict(model.state_dict(), assign=True)
    assert torch.equal(skeleton(x), model(x))


def test_a_failure_half_way_changes_nothing(monkeypatch):
    from narrowcast._modules import quantizing

    def quantize(weight, *arguments, real=quantizing.quantize, **options):
        if weight.shape == (32, 32):
            raise MemoryError
        return real(weight, *arguments, **options)

    monkeypatch.setattr(quantizing, "quantize", quantize)
    model = network()
    before = state_bytes(model)
    with pytest.raises(MemoryError, match=r"while quantizing 3\.weight"):
        quantize_model(model, "nvfp4")
    assert state_bytes(model) == before and not packed_layers(model)


def test_bad_arguments_are_named():
    for error, message, arguments, options in (
        (TypeError, "model must be", [{}, "nvfp4"], {}),
        (ValueError, "unknown scheme", [network(), "fp3"], {}),
        (ValueError, "rule must be", [network(), "nvfp4"], {"rule": "floor"}),
        (TypeError, "skip must be", [network(), "nvfp4"], {"skip": [nn.Linear]}),
    ):
        with pytest.raises(error, match=message):
            quantize_model(*arguments, **options)


def causal_model(model_type, **fields):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **fields)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()


def test_conv1d_becomes_a_linear_layer():
    model = causal_model("gpt2", n_embd=64, n_layer=1, n_head=2, vocab_size=96)
    expected = rounded(model, "nvfp4", "c_attn.weight", "c_proj.weight", "c_fc.weight", transposed=True)
    assert len(packed_layers(quantize_model(model, "nvfp4"))) == 4
    assert_near(model(TOKENS).logits, expected(TOKENS).logits)


def test_weights_that_the_model_rescales_in_place_stay_wide():
    model = causal_model("rwkv", hidden_size=32, num_hidden_layers=2, vocab_size=96)
    expected = rounded(model, "mxfp4", "key.weight", "receptance.weight", "attention.value.weight", "head.weight")
    assert_near(quantize_model(model, "mxfp4")(TOKENS).logits, expected(TOKENS).logits)


EXPERTS = {
    "qwen3_moe": ({**MOE, "moe_intermediate_size": 64}, False),
    "gpt_oss": ({**MOE, "intermediate_size": 64}, True),
    "llama4_text": ({**MOE, "intermediate_size": 64, "intermediate_size_mlp": 64}, True),
}


@DEVICES
@pytest.mark.parametrize(
    ("model_type", "implementation"),
    [
        *((name, way) for name in ("qwen3_moe", "gpt_oss") for way in ("eager", "grouped_mm", "batched_mm")),
        ("llama4_text", None),
    ],
)
def test_experts_compute_from_their_codes(backend, model_type, implementation, monkeypatch):
    fields, transposed = EXPERTS[model_type]
    model, tokens = causal_model(model_type, **fields).to(backend.device), TOKENS.to(backend.device)
    stacks = "experts.gate_up_proj", "experts.down_proj"
    expected, wide_bytes = rounded(model, "nvfp4", *stacks, transposed=transposed), held_bytes(model)
    if implementation:
        expected.set_experts_implementation("eager")
        model.set_experts_implementation(implementation)
    quantize_model(model, "nvfp4", skip="*.weight")
    assert not any(name.endswith(stacks) for name, _ in model.named_parameters()) and held_bytes(model) < wide_bytes

    forbid_decoding(monkeypatch)
    for each in (model, expected):
        each(tokens, labels=tokens).loss.backward()
    assert_near(model(tokens).logits, expected(tokens).logits)
    assert_near(*(each.get_input_embeddings().weight.grad for each in (model, expected)))


def test_a_model_with_experts_is_copied_cast_and_compiled(monkeypatch, forget_compiled_code):
    model = quantize_model(causal_model("qwen3_moe", **EXPERTS["qwen3_moe"][0]), "nvfp4")
    forbid_decoding(monkeypatch)
    with torch.no_grad():
        expected = model(TOKENS).logits
        twin = pickle.loads(pickle.dumps(model))
        twin.model.layers[0].mlp.compile(backend="eager")
        assert_near(twin(TOKENS).logits, expected)
        twin = copy.deepcopy(model)
        assert twin.bfloat16()(TOKENS).logits.dtype == torch.bfloat16
    codes = {name: value for name, value in state_bytes(model).items() if not name.endswith(".weight")}
    assert codes and codes.items() <= state_bytes(twin).items()


def test_a_dense_model_compiles_as_one_graph(forget_compiled_code):
    model = quantize_model(causal_model("llama", **SMALL), "nvfp4")
    with torch.no_grad():
        compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
        assert_near(compiled(TOKENS, use_cache=False).logits, model(TOKENS).logits)


def test_save_pretrained_writes_no_folder_that_nothing_loads(tmp_path):
    with pytest.raises(ValueError, match="quantized with narrowcast and is not serializable"):
        quantize_model(tiny("llama"), "nvfp4").save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_float64_model_is_refused_and_left_alone():
    model = network().double()
    with pytest.raises(TypeError, match=r"0\.weight is torch\.float64"):
        quantize_model(model, "nvfp4")
    assert not packed_layers(model)


def test_a_model_with_nothing_to_quantize_gives_a_warning():
    with pytest.warns(UserWarning, match="no weight to quantize"):
        quantize_model(nn.Conv2d(3, 3, 3), "nvfp4")
