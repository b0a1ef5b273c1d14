"""Whether torch is tracing, transforming or differentiating the code that makes a call."""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad

from narrowcast._arrays.torch import check_tensor

PLAIN = (torch.Tensor, torch.nn.Parameter)

# torch has no public way to ask about modes, transforms or forward mode, and the public `is_tracing` is slow.
_dispatch_modes = torch._C._len_torch_dispatch_stack
is_transformed = torch._C._are_functorch_transforms_active
_is_jit_tracing = torch._C._is_tracing


def is_traced() -> Any:
    return _dispatch_modes() or is_transformed() or _is_jit_tracing() or forward_ad._current_level >= 0


def is_transformed_or_forward() -> Any:
    """Under `torch.func` or in forward mode, neither of which an operator's own gradient serves."""
    return is_transformed() or forward_ad._current_level >= 0


def needs_operator(tensors: list[Any]) -> bool:
    """Whether a tracer, a transform or a tensor subclass must see a call on these. An absent one is None."""
    if torch.compiler.is_dynamo_compiling() or is_traced():
        return True
    return any(tensor is not None and type(tensor) not in PLAIN for tensor in tensors)


def check_traced(tensor: Any) -> None:
    # `torch.compile` traces no sparse tensor, and forbids a look at the layout in an autograd.Function's backward.
    if not torch.compiler.is_dynamo_compiling() or tensor.is_nested:
        check_tensor(tensor)


def _is_watched(tensor: Any) -> Any:
    return (tensor.requires_grad and torch.is_grad_enabled()) or is_traced()


def watcher(kind: type) -> Callable[[Any], bool]:
    """The test of whether torch must see a call on a tensor of this type."""
    return _is_watched if kind in PLAIN else lambda tensor: True
