"""`narrowcast.torch.Linear`: its results, its state, and the tensor that stands for its weight."""

import copy
import gc
import io
import pickle
import subprocess
import sys
import weakref

import pytest

import narrowcast as nc
from tests import oracle
from tests.frameworks.compiling import DEVICES, HOST, compile_counting
from tests.modules.checks import assert_near, forbid_decoding, state_bytes
from tests.oracle.inputs import normal
from tests.oracle.weights import WITH_ZERO_POINTS, random_weight

torch = pytest.importorskip("torch")
safetensors = pytest.importorskip("safetensors.torch")

from narrowcast.torch import Linear  # noqa: E402 (this imports torch)

SHAPE = (24, 96)
KINDS = {
    "nvfp4": ("nvfp4", False),
    "swizzled": ("mxfp4", True),
    "float scales": ("fp8_channel", False),
    "zero points": (WITH_ZERO_POINTS[1], False),
    "nested scales": ("q4_k", False),
}


class Case:
    """A layer, and the oracle's copy of what it holds."""

    def __init__(self, backend, kind="nvfp4", seed=0):
        scheme, swizzled = KINDS[kind]
        self.backend, self.weight = backend, random_weight(scheme, SHAPE, swizzled=swizzled, seed=seed)
        self.bias = normal(SHAPE[0], "float32", seed=seed + 2)
        self.layer = Linear(backend.translate(self.weight), backend.put(self.bias))

    def values(self):
        return self.backend.put(oracle.dequantize(self.weight))

    def check(self, layer, dtype="float32", rows=3, bias=None):
        x = normal((2, rows, SHAPE[1]), dtype)
        result = layer(self.backend.put(x)).detach()
        oracle.assert_close(
            self.backend.get(result), oracle.linear(x, self.weight, self.bias if bias is None else bias)
        )


@pytest.fixture
def case():
    return Case(HOST)


@DEVICES
@pytest.mark.parametrize("kind", KINDS)
def test_it_gives_the_oracles_product(backend, kind):
    case = Case(backend, kind)
    case.check(case.layer)
    assert isinstance(case.layer, torch.nn.Linear)
    assert (case.layer.out_features, case.layer.in_features) == SHAPE
    assert [name for name, _ in case.layer.named_parameters()] == ["bias"]


def test_it_shares_the_memory_of_its_weight():
    weight = HOST.translate(random_weight("nvfp4", SHAPE))
    layer = Linear(weight)
    assert layer.quantized.data is weight.data and layer.bias is None
    assert list(layer.state_dict()) == ["weight_data", "weight_scales", "weight_tensor_scale", "weight_scheme"]
    assert "nvfp4" in repr(layer)


CASTS = {
    "to": (lambda model: model.to(torch.float16), "float16"),
    "half": (lambda model: model.half(), "float16"),
    "bfloat16": (lambda model: model.bfloat16(), "bfloat16"),
    "type": (lambda model: model.type(torch.float16), "float16"),
    "to a tensor's": (lambda model: model.to(model[0].bias.detach().bfloat16()), "bfloat16"),
    "and back": (lambda model: model.double().float(), "float32"),
}


@DEVICES
@pytest.mark.parametrize("kind", ["nvfp4", "zero points"])
@pytest.mark.parametrize("name", CASTS)
def test_a_cast_changes_only_the_bias(backend, kind, name):
    case, (cast, dtype) = Case(backend, kind), CASTS[name]
    before = state_bytes(case.layer)
    cast(torch.nn.Sequential(case.layer))
    after = state_bytes(case.layer)
    assert after.pop("bias")[0] == case.layer.weight.dtype == getattr(torch, dtype)
    assert after == {name: value for name, value in before.items() if name != "bias"}
    case.check(case.layer, dtype, bias=oracle.cast(case.bias, dtype))


@DEVICES
def test_it_moves_between_devices(backend):
    case = Case(backend, "float scales")
    old_codes = weakref.ref(case.layer.quantized.data)
    on_host = copy.deepcopy(case.layer).to("cpu", torch.float32)
    Case(HOST, "float scales").check(on_host)
    case.check(on_host.to(backend.device))

    case.layer.to("meta")
    gc.collect()
    assert old_codes() is None
    assert case.layer.weight.is_meta and all(tensor.is_meta for tensor in case.layer.state_dict().values())
    assert case.layer(torch.empty(5, SHAPE[1], device="meta")).shape == (5, SHAPE[0])
    case.layer.to_empty(device=backend.device).load_state_dict(on_host.state_dict())
    case.check(case.layer)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("assign", [False, True])
def test_its_state_goes_through_safetensors(kind, assign):
    case, other = Case(HOST, kind), Case(HOST, kind, seed=1)
    other.check(other.layer)
    assert {type(tensor) for tensor in case.layer.state_dict().values()} == {torch.Tensor}
    other.layer.load_state_dict(safetensors.load(safetensors.save(case.layer.state_dict())), assign=assign)
    case.check(other.layer)


def test_the_state_of_another_scheme_is_refused():
    """The buffers of these two have the same names, dtypes and shapes."""
    fp8, int8 = (Linear(HOST.translate(random_weight(scheme, SHAPE))) for scheme in ("fp8_channel", "int8_channel"))
    before = state_bytes(fp8)
    with pytest.raises(RuntimeError, match=r"scheme mismatch for weight: .*int8.*e4m3"):
        fp8.load_state_dict(int8.state_dict())
    assert state_bytes(fp8) == before


def test_the_state_of_other_columns_or_dtypes_is_refused():
    """63 and 64 codes of 4 bits take the same bytes."""
    short, long = (Linear(nc.quantize(torch.randn(8, columns), "nvfp4")) for columns in (63, 64))
    with pytest.raises(RuntimeError, match=r"scheme mismatch for weight: .*\(8, 64\).*\(8, 63\)"):
        short.load_state_dict(long.state_dict())
    halved = {
        name: tensor.half() if tensor.is_floating_point() else tensor for name, tensor in long.state_dict().items()
    }
    with pytest.raises(RuntimeError, match="dtype mismatch for weight_tensor_scale"):
        long.load_state_dict(halved)


@pytest.mark.parametrize(("scheme", "part"), [("nvfp4", "scales"), ("mxfp8", "data")])
def test_codes_that_came_as_float8_are_loaded_by_their_bits(scheme, part):
    weight = random_weight(scheme, SHAPE)
    fields = vars(HOST.translate(weight))
    source = Linear(nc.Quantized(**fields | {part: fields[part].view(torch.float8_e4m3fn)}))
    layer = Linear(HOST.translate(random_weight(scheme, SHAPE, seed=1)))
    layer.load_state_dict(source.state_dict())
    x = normal((3, SHAPE[1]))
    oracle.assert_close(HOST.get(layer(HOST.put(x))), oracle.linear(x, weight, None))


@pytest.mark.parametrize("scheme", ["nvfp4", "fp8_tensor"])
def test_layers_that_were_cut_from_one_weight_load_their_own_scales(scheme):
    fused = HOST.translate(random_weight(scheme, (2 * SHAPE[0], SHAPE[1])))
    layers = torch.nn.ModuleList([Linear(fused[: SHAPE[0]]), Linear(fused[SHAPE[0] :])])
    weights = [random_weight(scheme, SHAPE, largest=largest) for largest in (1.0, 100.0)]
    layers.load_state_dict(torch.nn.ModuleList([Linear(HOST.translate(weight)) for weight in weights]).state_dict())
    x = normal((3, SHAPE[1]))
    for layer, weight in zip(layers, weights, strict=True):
        oracle.assert_close(HOST.get(layer(HOST.put(x))), oracle.linear(x, weight, None))


def test_an_empty_layer_still_names_its_scheme():
    layer = Case(HOST).layer
    expected = layer.weight_scheme.tolist()
    assert layer.to("meta").to_empty(device="cpu").weight_scheme.tolist() == expected


def test_a_bias_that_torch_broadcasts_is_added():
    case, x = Case(HOST), torch.randn(3, SHAPE[1])
    assert_near(torch.nn.functional.linear(x, case.layer.weight, torch.tensor(1.0)), x @ case.values().T + 1)


def through_torch_save(layer):
    file = io.BytesIO()
    torch.save(layer, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize("kind", ["swizzled", "zero points"])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), through_torch_save])
def test_a_copy_has_its_own_memory(kind, duplicate):
    case = Case(HOST, kind)
    case.check(case.layer)
    twin = duplicate(case.layer)
    case.layer.weight_data.zero_()
    case.layer.to("meta")
    assert type(twin) is Linear
    case.check(twin)


def test_a_bias_that_is_computed_is_followed(case):
    torch.nn.utils.parametrize.register_parametrization(case.layer, "bias", torch.nn.ReLU())
    case.check(case.layer, bias=case.bias.clip(0))


def test_replaced_buffers_are_followed(case):
    other = Case(HOST, seed=1)
    case.check(case.layer)
    other.check(lambda x: torch.func.functional_call(case.layer, other.layer.state_dict(), x))
    case.check(case.layer)


@DEVICES
@pytest.mark.parametrize("kind", KINDS)
def test_it_compiles_as_one_graph(backend, kind, forget_compiled_code):
    case, other = Case(backend, kind), Case(backend, kind, seed=1)
    compiled, graphs = compile_counting(case.layer, dynamic=True)
    case.check(compiled)
    case.check(compiled, rows=5)
    case.layer.load_state_dict(other.layer.state_dict(), assign=True)
    other.check(compiled)
    (graph,) = graphs
    assert "narrowcast.linear" in graph.code and "dequantize" not in graph.code


def test_compiled_code_may_read_the_weight(case, forget_compiled_code):
    compiled = torch.compile(
        lambda x: x.to(case.layer.weight.dtype) + case.layer.weight, fullgraph=True, backend="aot_eager"
    )
    assert torch.equal(compiled(torch.ones((), dtype=torch.half)), 1 + case.values())


@pytest.mark.parametrize("strict", [False, True])
def test_it_exports(case, strict):
    case.check(case.layer)
    case.check(torch.export.export(case.layer, (torch.ones(2, 3, SHAPE[1]),), strict=strict).module())
    case.check(case.layer)


@DEVICES
@pytest.mark.parametrize("compiled", [False, True])
def test_autocast_narrows_the_input(backend, compiled, forget_compiled_code):
    case = Case(backend)
    layer = compile_counting(case.layer)[0] if compiled else case.layer
    x = normal((3, SHAPE[1]), "float32")
    with torch.autocast(backend.device, torch.bfloat16), torch.no_grad():
        result = layer(backend.put(x))
    oracle.assert_close(backend.get(result), oracle.linear(oracle.cast(x, "bfloat16"), case.weight, case.bias))


@DEVICES
def test_gradients_reach_the_input_and_the_bias(backend):
    case = Case(backend)
    x = backend.put(normal((3, SHAPE[1]), "float32")).requires_grad_()
    upstream = backend.put(normal((3, SHAPE[0]), "float32", seed=5))
    case.layer(x).backward(upstream)
    assert_near(x.grad, (upstream.double() @ case.values().double()).float())
    assert_near(case.layer.bias.grad, upstream.sum(0))


PRODUCTS = {
    "linear": lambda x, w: torch.nn.functional.linear(x, weight=w),
    "x @ w.T": lambda x, w: x @ w.T,
    "matmul": lambda x, w: torch.matmul(x, w.data.float().t()),
    "w @ x": lambda x, w: w.to(x) @ x.transpose(0, 1),
    "embedding": lambda x, w: torch.nn.functional.embedding(torch.tensor([[5, 0], [23, 5]]), w),
}
OTHER_USES = {
    "along the other axis": lambda x, w: x[:, : SHAPE[0]] @ w,
    "a view": lambda x, w: w.view(2, -1, SHAPE[1])[1] * 2,
    "a slice": lambda x, w: w[3:7, 8:],
    "einsum": lambda x, w: torch.einsum("mk,nk->mn", x, w),
    "float64": lambda x, w: torch.nn.functional.linear(x.double(), w.double()),
    "a cut through blocks": lambda x, w: w.chunk(2, dim=1)[1],
    "numpy": lambda x, w: torch.from_numpy(w.detach().numpy()),
    "a clone": lambda x, w: w.clone().mul_(2),
    "a deep copy": lambda x, w: copy.deepcopy(w),
    "a pickle": lambda x, w: pickle.loads(pickle.dumps(w)),
}


@pytest.mark.parametrize("use", [*PRODUCTS, *OTHER_USES])
def test_the_weight_acts_as_the_wide_one(case, use, monkeypatch):
    x, function = HOST.put(normal((3, SHAPE[1]), "float32")), (PRODUCTS | OTHER_USES)[use]
    expected = function(x, case.values())
    if use in PRODUCTS:
        forbid_decoding(monkeypatch)
    with torch.inference_mode():
        result = function(x, case.layer.weight)
    assert type(result) is torch.Tensor
    assert_near(result, expected)


WRITES = {
    "in place": lambda layer: layer.weight.data.add_(1),
    "an initializer": lambda layer: layer.reset_parameters(),
    "out": lambda layer: torch.zeros(SHAPE, out=layer.weight),
    "an item": lambda layer: layer.weight.__setitem__(0, 1),
    "data": lambda layer: setattr(layer.weight, "data", torch.zeros(SHAPE)),
    "a parameter": lambda layer: setattr(layer, "weight", torch.nn.Parameter(torch.zeros(SHAPE))),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_write_to_the_weight_is_refused(case, write):
    with pytest.raises(RuntimeError, match="a packed weight cannot be changed"):
        WRITES[write](case.layer)
    case.check(case.layer)


def test_bad_arguments_are_named(case):
    weight = case.layer.quantized
    for error, message, arguments in (
        (TypeError, "weight must be a Quantized", [torch.ones(SHAPE)]),
        (TypeError, "must hold torch tensors", [nc.quantize(normal(SHAPE, "float32"), "nvfp4")]),
        (ValueError, "out_features, in_features", [nc.quantize(torch.ones(2, 2, 16), "nvfp4")]),
        (TypeError, "bias must be a tensor", [weight, True]),
        (ValueError, r"bias must have the shape \(24,\)", [weight, torch.ones(3)]),
        (ValueError, "bias must be on cpu", [weight, torch.ones(SHAPE[0], device="meta")]),
        (TypeError, "dtype must be", [weight, torch.ones(SHAPE[0], dtype=torch.int32)]),
    ):
        with pytest.raises(error, match=message):
            Linear(*arguments)


def test_only_from_pretrained_needs_transformers():
    script = """
import sys
sys.modules["transformers"] = None
import torch, narrowcast.torch
assert type(narrowcast.torch.quantize_model(torch.nn.Linear(32, 4), "mxfp4")) is narrowcast.torch.Linear
narrowcast.torch.from_pretrained("anything")
"""
    finished = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "ModuleNotFoundError: from_pretrained needs transformers 5: run `pip install" in finished.stderr
