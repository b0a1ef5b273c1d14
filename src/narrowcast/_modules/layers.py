"""The layers that compute from a packed weight. `torch.compile` reads their `forward`."""

from typing import Any

import torch

from narrowcast._api.linear import linear
from narrowcast._api.quantized import Quantized
from narrowcast._modules.holder import HeldWeight, Holder, weight_property
from narrowcast._modules.matrices import COMPUTE_DTYPES, Tensor, autocast, is_any_autocast_enabled, look_up
from narrowcast._modules.packed_tensor import PackedTensor, refuse_to_write


class Linear(Holder, torch.nn.Linear):  # type: ignore[misc]
    """A linear layer that computes with `nc.linear`, from a Quantized of shape (out_features, in_features).

    It shares the Quantized's memory. Casting the module changes the bias, and leaves the codes and scales alone.

    `quantized` is the Quantized. `weight` serves code that expects a tensor: it has the wide weight's shape and
    values, takes no memory, and cannot be changed. Its dtype is `dtype`, or else that of the bias, or torch's default.
    """

    # Pickles record this name, so it must outlast any move of the class.
    __module__ = "narrowcast.torch"

    weight = weight_property("weight")

    def __init__(self, weight: Quantized, bias: Tensor = None, *, dtype: Any = None) -> None:
        _check_weight(weight)
        _check_bias(bias, weight)
        if dtype is None:
            dtype = torch.get_default_dtype() if bias is None else bias.dtype
        if dtype not in COMPUTE_DTYPES:
            raise TypeError(f"dtype must be torch.float32, torch.float16 or torch.bfloat16, not {dtype!r}")
        # `nn.Linear.__init__` would allocate a wide weight.
        torch.nn.Module.__init__(self)
        self.out_features, self.in_features = weight.shape
        tensor = PackedTensor([(weight,)], weight.shape, False, dtype, weight.device)
        self._packed = {"weight": HeldWeight("weight", tensor)}
        self._packed["weight"].hold_in(self._buffers, tensor)
        if bias is not None and not (isinstance(bias, torch.nn.Parameter) and bias.dtype == dtype):
            bias = torch.nn.Parameter(bias.detach().to(dtype))
        self.register_parameter("bias", bias)

    @property
    def quantized(self) -> Quantized:
        weight: Quantized = self._packed["weight"].slots[0][0].piece(self._buffers)
        return weight

    def forward(self, input: Tensor) -> Tensor:
        if is_any_autocast_enabled():
            input = autocast(input)
        # `self.bias` goes through `Module.__getattr__`, which takes longer than all the rest of this method.
        # But DataParallel and pruning make the bias an ordinary attribute.
        parameters = self._parameters
        return linear(input, self.quantized, parameters["bias"] if "bias" in parameters else self.bias)  # noqa: SIM401

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, weight={self.quantized}"


def _check_weight(weight: Any) -> None:
    if not isinstance(weight, Quantized):
        raise TypeError(f"weight must be a Quantized, as nc.quantize gives it, not {type(weight).__name__}")
    if not isinstance(weight.data, torch.Tensor):
        raise TypeError(
            f"weight must hold torch tensors, not a {type(weight.data).__name__}: "
            "quantize a tensor, or pass library='torch' to nc.load_file"
        )
    if len(weight.shape) != 2:
        raise ValueError(f"weight must have the shape (out_features, in_features), not {weight.shape}")


def _check_bias(bias: Any, weight: Quantized) -> None:
    if bias is None:
        return
    if not isinstance(bias, torch.Tensor):
        raise TypeError(f"bias must be a tensor or None, not {type(bias).__name__}")
    if bias.shape != weight.shape[:1]:
        raise ValueError(f"bias must have the shape {weight.shape[:1]}, not {tuple(bias.shape)}")
    if bias.device != weight.device:
        raise ValueError(f"bias must be on {weight.device}, as the weight is, not on {bias.device}")


class Embedding(Holder, torch.nn.Embedding):  # type: ignore[misc]
    """Decodes only the rows that it looks up. It is made from an `nn.Embedding`, by `pack`."""

    weight = weight_property("weight")

    def forward(self, input: Tensor) -> Tensor:
        if self.max_norm is not None:
            refuse_to_write()
        weight = self._packed["weight"]
        return look_up((weight.slots[0][0].piece(self._buffers),), input, weight.dtype)
