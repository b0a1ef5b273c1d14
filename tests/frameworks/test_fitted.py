"""The further parts of fitted schemes, while torch traces and differentiates."""

import pytest

import narrowcast as nc
from tests import oracle
from tests.api.harness import assert_same
from tests.frameworks.compiling import DEVICES, HOST, export_for_any_rows, torch
from tests.modules.checks import assert_near
from tests.oracle.inputs import normal

pytestmark = pytest.mark.usefixtures("forget_compiled_code")
KINDS = pytest.mark.parametrize("scheme", ["uint4_group", "nf4", "q4_k"])
X = normal((8, 320))


def every_call(library, x, scheme):
    q = library.quantize(x, scheme)
    return q, library.dequantize(q), library.fake_quantize(x, scheme, rule="best")


@DEVICES
@KINDS
def test_compiled(backend, scheme):
    compiled = torch.compile(lambda x: every_call(nc, x, scheme), fullgraph=True, dynamic=True, backend="aot_eager")
    assert_same(backend.fetch(compiled(backend.put(X))), every_call(oracle, X, scheme))


@KINDS
def test_exported(scheme):
    program = export_for_any_rows(lambda x: every_call(nc, x, scheme), HOST.put(X), strict=False)
    assert_same(HOST.call(program, X[:5]), every_call(oracle, X[:5], scheme))


@DEVICES
@KINDS
def test_a_compiled_product_passes_its_gradient(backend, scheme):
    weight = oracle.quantize(X, scheme)
    q, values = backend.translate(weight), backend.put(oracle.dequantize(weight))
    x = backend.put(normal((3, 320), seed=1)).requires_grad_()
    result = torch.compile(nc.linear, fullgraph=True, backend="aot_eager")(x, q)
    result.sum().backward()
    assert_near(result, x @ values.T)
    assert_near(x.grad, values.sum(0).expand(3, -1))
