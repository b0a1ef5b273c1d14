"""The product of an array with a packed weight."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

from narrowcast import _hooks
from narrowcast._api.arguments import adopt_beside
from narrowcast._api.dispatch import is_compiling, is_watched
from narrowcast._api.inputs import ArrayType, copying_first
from narrowcast._api.linear_strips import StripProduct
from narrowcast._api.plans import backend_for, cached, skip
from narrowcast._api.quantized import Quantized, check_parts
from narrowcast._api.results import Result
from narrowcast._api.traced import Traced
from narrowcast._arrays.adoption import adopt_view, array_adopters
from narrowcast._arrays.library import Array, Library, Shape
from narrowcast._backends.base import Operands
from narrowcast._kernels.linear.product import LONGEST_AXIS, Product, Sizes
from narrowcast._spec.dtypes import dtype_name
from narrowcast._spec.formats import BFLOAT16, FLOAT16, FLOAT32, Format
from narrowcast._spec.parts import PART_NAMES
from narrowcast._spec.schemes import Scheme

_FORMATS: dict[str, Format] = {format.name: format for format in (FLOAT32, FLOAT16, BFLOAT16)}
_Multiply: TypeAlias = Callable[[Operands], Array | None]
"""Fills the operand called "result". Only where arrays never change may it return another array instead."""


def linear(x: Array, weight: Quantized, bias: Array = None, *, out: Array = None, backend: str | None = None) -> Array:
    """`x @ dequantize(weight).T + bias`, straight from the packed weight.

    `x` is (..., K), in float32, float16 or bfloat16, and is never quantized. `weight` is (N, K), and `bias` is (N,).
    The result is (..., N), in the dtype of `x`. In torch, gradients pass to `x` and `bias`.
    """
    if (
        is_compiling()
        or ((test := is_watched[type(x)]) and test(x))
        or (bias is not None and (test := is_watched[type(bias)]) and test(bias))
    ):
        return _hooks.torch_routing().route_linear(x, weight, bias, out, backend)
    return direct_linear(x, weight, bias, out, backend)


def direct_linear(x: Array, weight: Quantized, bias: Array, out: Array, backend: str | None) -> Array:
    """The call's work, unseen by torch."""
    if type(x) is Traced:
        raise TypeError("linear cannot be called inside a kernel: call it on the kernel's result")
    if not isinstance(weight, Quantized):
        raise TypeError(f"weight must be a Quantized, as quantize returns it, not {type(weight).__name__}")
    library, source, strides = array_adopters.get(type(x), adopt_view)(x)
    operands = {"x": source}
    types = [("x", source.dtype, source.shape, strides)]
    for name in PART_NAMES:
        if (given := getattr(weight, name)) is not None:
            array, strides = adopt_beside("weight", given, library, "x")
            operands[name] = array
            types.append((name, array.dtype, array.shape, strides))
    if bias is not None:
        array, strides = adopt_beside("bias", bias, library, "x")
        operands["bias"] = array
        types.append(("bias", array.dtype, array.shape, strides))
    result, multiply = _plan(library, weight.scheme, weight.shape, weight.swizzled, tuple(types), backend)
    if out is None:
        out = result.allocate()
    else:
        result.check(out, [x, bias, *(getattr(weight, name) for name in PART_NAMES)])
    operands["result"] = out
    made = multiply(operands)
    return result.deliver(out if made is None else made)


@cached
def _plan(
    library: Library,
    scheme: Scheme,
    shape: Shape,
    swizzled: bool,
    types: tuple[tuple[str, Any, Shape, Shape | None], ...],
    backend: Any,
) -> tuple[Result, _Multiply]:
    """`types` has the name, dtype, shape and strides of each array."""
    parts = {name: ArrayType(library, dtype, tuple(lengths), strides) for name, dtype, lengths, strides in types}
    x, bias = parts.pop("x"), parts.pop("bias", None)
    check_parts(scheme, shape, tuple((name, part.dtype, part.shape) for name, part in parts.items()), swizzled)
    _check_shapes(x, shape, bias)
    product = Product(scheme, swizzled, _format_of("x", x), bias and _format_of("bias", bias))
    result = Result(library, (*x.shape[:-1], shape[0]), x.dtype)
    chosen = backend_for(library, backend)
    if not chosen:
        return result, skip
    rows, is_quick = math.prod(x.shape[:-1]), library.multiplies_quickly(x.dtype)
    is_fused = chosen.fuses_product(product, rows, is_quick)
    if 0 in result.shape:
        return result, skip
    if not (shape[1] and max(rows, *shape) < LONGEST_AXIS and _has_rows(parts["data"])):
        # Our own kernels cannot walk such a weight, but `dequantize` can.
        return result, StripProduct(library, product, shape, FLOAT32)
    copied = [name for name, array in (("x", x), ("bias", bias)) if array and array.strides is not None]
    copied += [name for name, part in parts.items() if not _has_rows(part)]
    views = {name: part.dense_view if name in copied else part.view for name, part in parts.items()}
    pitches = {f"{name}_pitch": view.strides[0] for name, view in views.items() if len(view.shape) == 2}
    sizes = Sizes(rows, *shape, **pitches)
    if is_fused:
        return result, copying_first(copied, library, chosen.prepare_product(product, sizes, library))
    if not is_quick:
        return result, StripProduct(library, product, shape, FLOAT32)
    repair = chosen.prepare_repair(product, sizes, library)
    return result, StripProduct(library, product, shape, product.x, copying_first(copied, library, repair))


def _has_rows(part: ArrayType) -> bool:
    """Whether each row is contiguous, and they run forwards."""
    return part.strides is None or (part.view.has_contiguous_rows and part.strides[0] >= 0)


def _format_of(name: str, array: ArrayType) -> Format:
    if (found := dtype_name(array.dtype)) not in _FORMATS:
        raise TypeError(f"{name} must be an array of float32, float16 or bfloat16, not {found}")
    return _FORMATS[found]


def _check_shapes(x: ArrayType, shape: Shape, bias: ArrayType | None) -> None:
    if len(shape) != 2:
        raise ValueError(f"weight must be a matrix of shape (N, K), not {shape}")
    if not x.shape or x.shape[-1] != shape[1]:
        raise ValueError(f"x must have shape (..., {shape[1]}) for a weight of shape {shape}, not {x.shape}")
    if bias and bias.shape != shape[:1]:
        raise ValueError(f"bias must have shape ({shape[0]},) for a weight of shape {shape}, not {bias.shape}")
