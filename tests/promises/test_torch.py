"""What torch saved with each release: tensors, schemes and an exported program, and the names that those depend on."""

import importlib

import pytest

import narrowcast as nc
from tests import oracle
from tests.promises import RELEASES, each_release, lost, python_interface, recorded, samples
from tests.promises.test_files import assert_are_the_quantized_samples, assert_holds, assert_same_records
from tests.promises.test_python import run_python

torch = pytest.importorskip("torch")
importlib.import_module("narrowcast.torch")


def to_numpy(tensor):
    name = str(tensor.dtype).removeprefix("torch.")
    integers = tensor.view(getattr(torch, f"int{8 * tensor.element_size()}"))
    return integers.numpy().view(oracle.FORMATS[name].dtype if name in oracle.FORMATS else name)


def only_adds_defaults(old_text, new_text):
    """Whether a schema is the old one, but for arguments at the end that have defaults."""
    old, new = torch._C.parse_schema(old_text), torch._C.parse_schema(new_text)
    count = len(old.arguments)
    shortened = torch.FunctionSchema(new.name, new.overload_name, new.arguments[:count], new.returns, False, False)
    return str(shortened) == old_text and all(added.has_default_value() for added in new.arguments[count:])


@pytest.mark.parametrize(
    ("schema", "is_allowed"),
    [
        ("a::f(Tensor x, int n=1) -> Tensor", True),
        ("a::f(Tensor x, int n=1, Tensor? y=None) -> Tensor", True),
        ("a::f(Tensor x, Tensor? y=None, int n=1) -> Tensor", False),
        ("a::f(Tensor x, int n=1, *, Tensor y) -> Tensor", False),
        ("a::f(Tensor x, int n=2) -> Tensor", False),
        ("a::f(Tensor x, int m=1) -> Tensor", False),
        ("a::f(Tensor x, int? n=1) -> Tensor", False),
        ("a::f(Tensor x, SymInt n=1) -> Tensor", False),
        ("a::f(Tensor x, int n=1) -> Tensor[]", False),
        ("a::f(Tensor x) -> Tensor", False),
    ],
)
def test_which_changes_to_a_schema_are_allowed(schema, is_allowed):
    assert only_adds_defaults("a::f(Tensor x, int n=1) -> Tensor", schema) == is_allowed


@each_release
def test_operator_schemas_and_pytrees(release):
    old, new = recorded(release, "torch"), python_interface.describe_torch()
    for name, schema in old.pop("schemas").items():
        assert only_adds_defaults(schema, new["schemas"][name]), f"{schema} became {new['schemas'][name]}"
    if release.name == "0.1.0":
        # Its context left out the name that a user gave to a scale format. 0.2.0 added that.
        del old["pytrees"]["own scale"]["serialized"]
    assert lost(old, new) == []


@each_release
def test_saved_quantized(release):
    assert_are_the_quantized_samples(torch.load(release / "quantized.pt"), to_numpy)


@each_release
def test_saved_schemes(release):
    # torch matches each class to the file by its module's name, so a class that moves must keep its `__module__`.
    with torch.serialization.safe_globals([nc.Scheme, nc.FloatFormat, nc.IntFormat, type(nc.get_format("e8m0"))]):
        assert_same_records(torch.load(release / "schemes.pt"), samples.schemes(nc))


@each_release
def test_an_exported_program(release):
    # Not the values that it was exported with.
    values = samples.VALUES[::-1] * -3
    x = torch.from_numpy(values)
    results = torch.export.load(release / "program.pt2").module()(x, nc.quantize(x, "nvfp4"))
    expected = samples.program(oracle, values, oracle.quantize(values, "nvfp4"))
    public = {name for name in recorded(release, "torch")["schemas"] if "::_" not in name}
    assert {f"narrowcast::{name}" for name in results} == public
    assert_holds(results.pop("quantize"), expected["quantize"], to_numpy)
    for name, result in results.items():
        compare = oracle.assert_close if name == "linear" else oracle.assert_same
        compare(to_numpy(result), expected[name])


def test_importing_narrowcast_torch_is_all_that_loading_needs():
    release = RELEASES / "0.1.0"
    script = """if True:
        import sys, torch
        import narrowcast.torch
        print(type(torch.load(sys.argv[1])["nvfp4"]).__name__, type(torch.export.load(sys.argv[2])).__name__)
    """
    assert run_python(script, release / "quantized.pt", release / "program.pt2") == "Quantized ExportedProgram"
