"""A Quantized as a node of torch's and JAX's pytrees.

The shape is not in the context, which is fixed: it follows from `data`, so that lengths may be dynamic or batched.
"""

from collections.abc import Iterable
from operator import index
from typing import Any

from narrowcast._api.quantized import Quantized, unchecked_quantized
from narrowcast._arrays.adoption import on_first_use
from narrowcast._arrays.library import Array, Shape
from narrowcast._spec.parts import parts_of
from narrowcast._spec.schemes import Scheme, get_scheme
from narrowcast._spec.serialization import read_scheme, spell_scheme

Context = tuple[str, int] | tuple[str, int, bool]
"""The scheme, how many values of padding end each row, and `swizzled` if it is set: saved programs have no False."""


def _padded_shape(data: Any, scheme: Scheme) -> Shape:
    # Mapping over a tree may put anything in an array's place.
    *leading, size = getattr(data, "shape", None) or (0,)
    return (*leading, size * 8 // scheme.element.bits)


def flatten(q: Quantized) -> tuple[list[Array], Context]:
    context = spell_scheme(q.scheme), index(_padded_shape(q.data, q.scheme)[-1] - q.shape[-1])
    return [getattr(q, part.name) for part in parts_of(q.scheme)], (*context, True) if q.swizzled else context


def unflatten(leaves: Iterable[Array], context: Context) -> Quantized:
    scheme = get_scheme(read_scheme(context[0]))
    arrays = {part.name: leaf for part, leaf in zip(parts_of(scheme), leaves, strict=True)}
    *leading, columns = _padded_shape(arrays["data"], scheme)
    return unchecked_quantized(scheme, (*leading, columns - context[1]), arrays, swizzled=len(context) > 2)


def _register_with_jax() -> None:
    import jax

    jax.tree_util.register_pytree_node(Quantized, flatten, lambda context, leaves: unflatten(leaves, context))


on_first_use["jax"] = _register_with_jax
