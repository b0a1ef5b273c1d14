"""One operator for all users' kernels. A key names the traced function that it runs.

The key is a hash of all that was traced, so torch's caches on disk can never take one kernel for another. The traced
function itself stays in this process.
"""

import hashlib
import io
import pickle
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch

from narrowcast._api.inputs import ArrayType
from narrowcast._api.plans import cached
from narrowcast._api.traced import Traced
from narrowcast._api.traced_quantize import TracedQuantized
from narrowcast._api.tracing import NumberType, Trace, trace
from narrowcast._api.user_kernels import KernelFunction
from narrowcast._ir.graph import in_order
from narrowcast._ir.values import Value
from narrowcast._kernels.operands import Scalar
from narrowcast._kernels.user.arithmetic import number_bits
from narrowcast._spec.formats import Format, get_format
from narrowcast._spec.numbers import checked_integer
from narrowcast._spec.parts import parts_of
from narrowcast._spec.schemes import SCHEMES, Scheme, get_scheme
from narrowcast._spec.serialization import read_format, read_scheme, spell_format, spell_scheme
from narrowcast._torch.definition import define, define_into
from narrowcast._torch.parameters import find_scheme, lift_rounding
from narrowcast._torch.results import quantized_type, tensors_of

Description: TypeAlias = tuple[str, Any]
"""An argument in plain values, which `torch.compile` can hold as constants. Its kind is one of these, with a detail:

    "tensor"            its dtype
    "float"             None
    "integer"           the least integer that a kernel gives the same type
    "seed"              whether the seed is a tensor
    "format", "scheme"  its spelling
    "constant"          itself
"""

ResultForm: TypeAlias = tuple[Scheme, int, bool] | None
"""A quantized result's scheme, axis and `swizzled`. None for an array."""
SpelledForm: TypeAlias = tuple[str, str, bool] | None
"""The same in text. With dynamic shapes, `torch.compile` mishandles any integer that untraced code returns."""


class _Registered(NamedTuple):
    kernel: KernelFunction
    """It returns a tuple of what the user's function did, and runs none of the user's code."""
    described: tuple[Description, ...]
    forms: tuple[ResultForm, ...]


_REGISTERED: dict[str, _Registered] = {}


class _GraphPickler(pickle.Pickler):
    """Writes a traced value as the list of its graph's nodes."""

    def persistent_id(self, value: Any) -> Any:
        # A user's subclass of a record may have no name under which to pickle it.
        if isinstance(value, Format):
            return spell_format(value)
        if isinstance(value, Scheme):
            return spell_scheme(value)
        if not isinstance(value, Value):
            return None
        places = {node: place for place, node in enumerate(in_order([value]))}
        return [
            (node.operation, node.type, node.lanes, [places[operand] for operand in node.operands], node.attribute)
            for node in places
        ]


def _key(traced: Trace, kinds: list[str]) -> str:
    """`listing` would not do: it shows a format by its name alone, and two formats may share one."""
    written = io.BytesIO()
    pickler = _GraphPickler(written)
    # Without its memo, a pickle does not depend on which of the equal objects are one object.
    pickler.fast = True
    pickler.dump((traced, kinds))
    return hashlib.sha256(written.getvalue()).hexdigest()[:32]


def _for_tracing(kind: str, detail: Any) -> Any:
    if kind == "tensor":
        return ArrayType(None, detail, ())  # type: ignore[arg-type]
    if kind in ("float", "integer"):
        return NumberType(number_bits(0.0 if kind == "float" else detail)[0])
    if kind == "seed":
        return Scalar("seed", detail)
    if kind == "format":
        return get_format(read_format(detail))
    return get_scheme(read_scheme(detail)) if kind == "scheme" else detail


@cached
def register_kernel(
    function: Callable[..., Any], described: tuple[Description, ...], keywords: tuple[str, ...]
) -> tuple[str, tuple[SpelledForm, ...], bool]:
    """Trace a user's function. Returns its key, the form of each result, and whether they come as a tuple."""
    traced = trace(function, [_for_tracing(*each) for each in described], keywords)
    returned = tuple(each if isinstance(each, TracedQuantized) else Traced(each) for each in traced.results)
    forms = tuple(
        (each.work.scheme, each.axis, each.work.swizzled is not None) if isinstance(each, TracedQuantized) else None
        for each in traced.results
    )
    key = _key(traced, [kind for kind, _ in described])
    _REGISTERED.setdefault(key, _Registered(KernelFunction(lambda *_: returned), described, forms))
    return key, tuple(map(_spell_form, forms)), traced.returns_tuple


def _spell_form(form: ResultForm) -> SpelledForm:
    if form is None:
        return None
    scheme, axis, swizzled = form
    spelling = spell_scheme(scheme)
    # Compiled code would build a spelled scheme anew in each call, but it only looks up a named one.
    names = [name for name, named in SCHEMES.items() if spell_scheme(named) == spelling]
    return names[0] if names else spelling, str(checked_integer("axis", axis, -(2**63), 2**63)), swizzled


def read_form(form: SpelledForm) -> ResultForm:
    return None if form is None else (find_scheme(read_scheme(form[0])), int(form[1]), form[2])


def results_from(parts: Sequence[Any], types: Sequence[Any]) -> tuple[Any, ...]:
    """From the tensors of all results, in order. `types` has a `QuantizedType` for each result, or None."""
    results, start = [], 0
    for type in types:
        results.append(parts[start] if type is None else type.holding(parts[start:]))
        start += 1 if type is None else len(parts_of(type.scheme))
    return tuple(results)


def result_types(forms: Sequence[ResultForm], tensors: Sequence[Any]) -> list[Any]:
    """A `QuantizedType` for each result, or None for an array."""
    if all(form is None for form in forms):
        return list(forms)
    shape = torch.broadcast_shapes(*[tensor.shape for tensor in tensors])
    return [None if form is None else quantized_type(form[0], shape, form[1], form[2]) for form in forms]


def _registered(key: str) -> _Registered:
    if key not in _REGISTERED:
        raise RuntimeError(
            "this program calls an @nc.kernel that another process traced, and a saved program does not hold its "
            "kernels: export the model again in this process"
        )
    return _REGISTERED[key]


def _arguments(
    described: Sequence[Description], tensors: list[Any], floats: list[float], integers: list[Any], *rounding: Any
) -> tuple[Any, ...]:
    remaining = {"tensor": iter(tensors), "float": iter(floats), "integer": iter(integers)}
    arguments = []
    for kind, detail in described:
        # A constant has done its work in the trace, and only keeps its place.
        value = next(remaining[kind]) if kind in remaining else None
        if kind == "integer":
            # A symbol's value makes no difference to a shape, and to look at it would fix it.
            value = detail if isinstance(value, torch.SymInt) else detail + (value - detail) % 2**64
        elif kind == "seed":
            value = lift_rounding(None, *rounding)
        arguments.append(value)
    return tuple(arguments)


def _run(key: str, backend: str | None, *operands: Any) -> list[Any]:
    kernel, described, _ = _registered(key)
    results = kernel._direct(_arguments(described, *operands), {}, None, backend)
    return [tensor for result in results for tensor in tensors_of(result)]


def _run_into(out: list[Any], key: str, backend: str | None, tensors: list[Any], *scalars: Any) -> None:
    kernel, described, forms = _registered(key)
    outs = results_from(out, result_types(forms, tensors))
    kernel._direct(_arguments(described, tensors, *scalars), {}, outs, backend)


_INPUTS = (
    "str key, str? backend, Tensor[] tensors, float[] floats, SymInt[] integers, "
    "Tensor? seed, SymInt? seed_number, SymInt offset"
)
KERNEL = define("_kernel", f"({_INPUTS}) -> Tensor[]", _run)
KERNEL_INTO = define_into("_kernel", _INPUTS, _run_into)
