"""The tensor that model code finds where the wide weight was.

Much code reads a weight instead of calling its layer: for its dtype, or to multiply by one expert of a stack. A
PackedTensor has the wide weight's shape, dtype and device, and no memory of its own. The functions in `HANDLERS` work
on the codes. Any other gets a decoded copy, which lasts for that call. Writing is refused.
"""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

import torch
from torch.utils import _pytree as pytree

from narrowcast._modules.matrices import Matrix, Tensor, decode

_Handler = TypeVar("_Handler", bound=Callable[..., Any])

HANDLERS: dict[Any, Callable[..., Any]] = {}
"""By torch's function. A handler takes that function's arguments, and returns NotImplemented to decline."""


def handles(*functions: Any) -> Callable[[_Handler], _Handler]:
    def register(handler: _Handler) -> _Handler:
        HANDLERS.update(dict.fromkeys(functions, handler))
        return handler

    return register


def decode_all(matrices: Sequence[Matrix], shape: Sequence[int], transposed: bool, dtype: Any) -> Tensor:
    """The values of a PackedTensor with these fields."""
    if len(shape) == 2:
        values = decode(matrices[0], dtype)
    else:
        values = torch.stack([decode(matrices[index], dtype) for index in range(shape[0])])
    return values.mT.contiguous() if transposed else values


class PackedTensor(torch.Tensor):  # type: ignore[misc]
    """A matrix, or a stack of them."""

    matrices: Sequence[Matrix]
    transposed: bool
    """Whether the last two axes of `shape` are those of the matrices, swapped."""

    def __new__(
        cls, matrices: Sequence[Matrix], shape: Sequence[int], transposed: bool, dtype: Any, device: Any
    ) -> "PackedTensor":
        self: PackedTensor = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        self.matrices, self.transposed = matrices, transposed
        return self

    def like(self, matrices: Sequence[Matrix], shape: Sequence[int]) -> "PackedTensor":
        return type(self)(matrices, shape, self.transposed, self.dtype, self.device)

    def decoded_for(self, function: Any) -> Tensor:
        """The wide tensor that `function` gets in place of this one."""
        return decode_all(self.matrices, self.shape, self.transposed, self.dtype)

    def __repr__(self) -> str:
        return f"<packed {self.dtype} tensor of shape {tuple(self.shape)}, on {self.device}>"

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        options = options or {}
        # Without this, every look at a shape or a dtype would come back here.
        with torch._C.DisableTorchFunctionSubclass():
            handler = HANDLERS.get(function)
            result = handler(*arguments, **options) if handler else NotImplemented
            return function(*arguments, **options) if result is NotImplemented else result

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        """Reached by whatever needs the values, and has no handler."""
        options = options or {}
        if any(isinstance(tensor, PackedTensor) for tensor in _written_by(operator, arguments, options)):
            refuse_to_write()
        arguments, options = pytree.tree_map_only(
            PackedTensor, lambda tensor: tensor.decoded_for(operator), (arguments, options)
        )
        return operator(*arguments, **options)


def _written_by(operator: Any, arguments: Sequence[Any], options: dict[str, Any]) -> list[Any]:
    parameters = operator._schema.arguments
    given = dict(zip([parameter.name for parameter in parameters], arguments, strict=False)) | options
    written = [given.get(each.name) for each in parameters if each.alias_info and each.alias_info.is_write]
    return list(pytree.tree_leaves(written))


def refuse_to_write() -> NoReturn:
    raise RuntimeError(
        "a packed weight cannot be changed: make the change, such as merging an adapter, in the wide model, "
        "and quantize that"
    )


@handles(torch.Tensor.__setitem__, torch.Tensor.data.__set__)
def _assign(target: Tensor, *values: Any) -> Any:
    return refuse_to_write() if isinstance(target, PackedTensor) else NotImplemented


def _on_decoded(method: Callable[..., Any]) -> Callable[..., Any]:
    return lambda tensor, *arguments, **options: method(tensor.decoded_for(method), *arguments, **options)


# These read a tensor's memory, and never reach `__torch_dispatch__`.
for _method in (torch.Tensor.numpy, torch.Tensor.tolist, torch.Tensor.__reduce_ex__, torch.Tensor.__deepcopy__):
    HANDLERS[_method] = _on_decoded(_method)
