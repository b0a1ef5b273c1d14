"""The calls as torch operators. Importing this registers them, and makes Quantized known to torch."""

import torch
from torch.utils import _pytree as pytree

from narrowcast._api import trees
from narrowcast._api.quantized import Quantized
from narrowcast._spec.parts import parts_of
from narrowcast._torch import kernel_operators as kernel_operators
from narrowcast._torch import linear_operators as linear_operators
from narrowcast._torch import operators as operators


def _flatten_with_keys(q: Quantized) -> tuple[list[tuple[object, object]], trees.Context]:
    leaves, context = trees.flatten(q)
    return [
        (pytree.GetAttrKey(part.name), leaf) for part, leaf in zip(parts_of(q.scheme), leaves, strict=True)
    ], context


pytree.register_pytree_node(
    Quantized,
    trees.flatten,
    trees.unflatten,
    flatten_with_keys_fn=_flatten_with_keys,
    serialized_type_name="narrowcast.Quantized",
    to_dumpable_context=list,
    from_dumpable_context=tuple,
)
torch.serialization.add_safe_globals([Quantized])
