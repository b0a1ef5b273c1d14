"""Defining an operator by one function. That is its shape function too: the same checks and shapes, on meta tensors."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree as pytree


def _as_meta(tensor: Any) -> Any:
    return tensor.new_empty(tensor.shape, device="meta")


def define(name: str, schema: str, run: Callable[..., Any], mutates: tuple[str, ...] = ()) -> Any:
    """Returns torch's definition. Results are on the device of the first tensor argument."""

    def shapes(*given: Any) -> Any:
        model = next(leaf for leaf in pytree.tree_leaves(given) if isinstance(leaf, torch.Tensor))
        results = run(*pytree.tree_map_only(torch.Tensor, _as_meta, given))
        return pytree.tree_map_only(torch.Tensor, lambda meta: model.new_empty(meta.shape, dtype=meta.dtype), results)

    defined = torch.library.custom_op(f"narrowcast::{name}", run, mutates_args=mutates, schema=schema)
    defined.register_fake(shapes)
    return defined


def define_into(name: str, inputs: str, run: Callable[..., None]) -> Any:
    """The twin of the operator `name` that fills the tensors of its first argument. Returns its overload."""
    name = f"_{name.lstrip('_')}_into"
    define(name, f"(Tensor(a!)[] out, {inputs}) -> ()", run, mutates=("out",))
    return overload_of(name)


def overload_of(name: str) -> Any:
    return getattr(torch.ops.narrowcast, name).default
