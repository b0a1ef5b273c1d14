"""What the tests of packed modules share."""

import numpy as np
import pytest

from tests import oracle

torch = pytest.importorskip("torch")


def oracle_values(weight, scheme, **options):
    """A float32 matrix as the oracle quantizes and decodes it."""
    quantized = oracle.quantize(np.ascontiguousarray(weight.detach().cpu().numpy()), scheme, **options)
    return torch.from_numpy(oracle.dequantize(quantized)).to(weight.device)


def assert_near(actual, expected, most=1e-4):
    """For float32 models, whose sums differ only in their order. A misplaced matrix makes an error near 1."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert (actual.double() - expected.double()).norm() < most * expected.double().norm()


def state_bytes(model):
    """A copy of each tensor's dtype and bytes."""
    return {
        name: (tensor.dtype, tensor.reshape(-1).view(torch.uint8).cpu().numpy().tobytes())
        for name, tensor in model.state_dict().items()
    }


def held_bytes(model):
    """The memory behind its parameters and buffers."""
    storages = [tensor.untyped_storage() for tensor in (*model.parameters(), *model.buffers())]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def forbid_decoding(monkeypatch):
    """From now on, a packed weight may only be multiplied by, or have rows looked up."""
    monkeypatch.setattr("narrowcast._modules.packed_tensor.decode", lambda *_: pytest.fail("a weight was decoded"))
