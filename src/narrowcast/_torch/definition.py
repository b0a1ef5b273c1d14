"""Defining an operator by one function. That is its shape function too: the same checks and shapes, on meta tensors."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree as pytree


def _as_meta(tensor: Any) -> Any:
    return tensor.new_empty(tensor.shape, device="meta")


def define(name: str, schema: str, run: Callable[..., Any]) -> Any:
    """Returns its overload. Results are on the device of the first tensor argument."""

    def shapes(*given: Any) -> Any:
        model = next(leaf for leaf in pytree.tree_leaves(given) if isinstance(leaf, torch.Tensor))
        results = run(*pytree.tree_map_only(torch.Tensor, _as_meta, given))
        return pytree.tree_map_only(torch.Tensor, lambda meta: model.new_empty(meta.shape, dtype=meta.dtype), results)

    # `custom_op` does the same, but its wrappers take longer than a small call.
    full_name = f"narrowcast::{name}"
    torch.library.define(full_name, schema, tags=[torch.Tag.pt2_compliant_tag])
    torch.library.register_kernel(full_name, None, run)
    torch.library.register_fake(full_name, shapes)
    return getattr(torch.ops.narrowcast, name).default


def define_into(name: str, inputs: str, run: Callable[..., None]) -> Any:
    """The twin of the operator `name` that fills the tensors of its first argument. Returns its overload."""

    def run_apart(out: list[Any], *given: Any) -> None:
        try:
            run(out, *given)
        except ValueError:
            # An `out` that overlaps an input is refused before any work. Inductor can make one of correct code: it
            # drops the clone of a tensor that is not needed later.
            if not any(_shares_memory(leaf, out) for leaf in pytree.tree_leaves(given)):
                raise
            run(out, *pytree.tree_map(lambda leaf: leaf.clone() if _shares_memory(leaf, out) else leaf, given))

    return define(f"_{name.lstrip('_')}_into", f"(Tensor(a!)[] out, {inputs}) -> ()", run_apart)


def _shares_memory(value: Any, tensors: list[Any]) -> bool:
    if not isinstance(value, torch.Tensor) or value.is_meta:
        return False
    return value.untyped_storage().data_ptr() in [tensor.untyped_storage().data_ptr() for tensor in tensors]
