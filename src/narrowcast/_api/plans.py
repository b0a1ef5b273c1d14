"""A plan is a call with everything settled but its operands: the arrays, and the values of its scales and seed.

Plans are cached on the raw arguments, so that a repeated call costs little more than its allocation and its launch.
"""

import functools
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar, cast, get_args

from narrowcast import _settings
from narrowcast._api.arguments import one_of
from narrowcast._api.dispatch import Call, public_function
from narrowcast._api.inputs import ArrayType
from narrowcast._api.scalars import SCALE_RANGES, bind_scale, bind_seed
from narrowcast._api.traced import Traced
from narrowcast._arrays.adoption import adopt_view
from narrowcast._arrays.library import Adopter, Array, Library, Shape
from narrowcast._backends.base import Backend, Operands, Run
from narrowcast._backends.selection import BACKENDS, select_backend
from narrowcast._kernels.work import Launch
from narrowcast._spec.rounding import Stochastic
from narrowcast._spec.schemes import format_names

_Parameters = ParamSpec("_Parameters")
_Made = TypeVar("_Made")
_Result = TypeVar("_Result")
_CACHED_PLANS = 2048


class Plan(ABC, Generic[_Result]):
    @abstractmethod
    def execute(self, operands: dict[str, Any], given: Any, out: Array) -> _Result:
        """`operands` has the input as "source", and the scalars.

        `given` is the input before any contiguous copy, to check that `out` does not overlap it.
        """


def cached(make: Callable[_Parameters, _Made]) -> Callable[_Parameters, _Made]:
    """Like `lru_cache`, but it tells apart formats that differ only in name, and lets unhashable arguments through."""
    return cast(Callable[_Parameters, _Made], _Cache(make).find)


class _Cache(Generic[_Made]):
    def __init__(self, make: Callable[..., _Made]) -> None:
        self._make = make
        self.by_equality = functools.lru_cache(_CACHED_PLANS, typed=True)(self._made_with_records)
        self._by_names = functools.lru_cache(_CACHED_PLANS, typed=True)(self._made_for_names)
        _settings.on_reload += [self.by_equality.cache_clear, self._by_names.cache_clear]

    def _made_with_records(self, /, *arguments: Any, **options: Any) -> tuple[_Made, list[tuple[int, Any]]]:
        """The plan, and the formats and schemes from which it took its names, each with its position."""
        given = enumerate((*arguments, *options.values()))
        records = [(position, argument) for position, argument in given if format_names([argument])]
        return self._make(*arguments, **options), records

    def _made_for_names(self, names: tuple[str, ...], /, *arguments: Any, **options: Any) -> _Made:
        return self._make(*arguments, **options)

    def find(self, /, *arguments: Any, **options: Any) -> _Made:
        try:
            found, records = self.by_equality(*arguments, **options)
            for position, record in records:
                given = (*arguments, *options.values())
                # An equal record may have other names. Most calls pass the same object, and need not look.
                if given[position] is not record:
                    return self._by_names(format_names(given), *arguments, **options)
            return found
        except TypeError:
            pass
        # Perhaps an argument had no hash. The checks say what is wrong with it.
        return self._make(*arguments, **options)


def planned(
    adopt: Adopter = adopt_view, passes_gradient: bool = False, in_kernel: Callable[..., Any] | None = None
) -> Callable[[Callable[_Parameters, Plan[_Result]]], Callable[_Parameters, _Result]]:
    """Makes a public call of the function that plans it. That function's signature and docstring are the call's.

    It runs only when its plan is not cached, so it sees no array or scale. Its first argument arrives as an
    `ArrayType`, and a scale or a `Stochastic` as a `Scalar`. `out` goes straight to the plan's `execute`.

    `in_kernel` takes the call's place when the first argument is a traced value.
    """

    def decorate(make_plan: Callable[..., Plan[_Result]]) -> Callable[..., _Result]:
        signature = inspect.signature(make_plan)
        scales = {
            name: SCALE_RANGES[parameter.annotation]
            for name, parameter in signature.parameters.items()
            if parameter.annotation in SCALE_RANGES
        }
        takes_out, takes_rounding = "out" in signature.parameters, "rounding" in signature.parameters

        def make(
            library: Library, dtype: Any, shape: Shape, strides: Shape | None, /, *arguments: Any, **options: Any
        ) -> Plan[_Result]:
            return make_plan(ArrayType(library, dtype, tuple(shape), strides), *arguments, **options)

        cache = _Cache(make)
        by_equality = cache.by_equality

        def direct(first: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> _Result:
            if type(first) is Traced and in_kernel:
                return cast(_Result, in_kernel(first, *arguments, **options))
            library, source, strides = adopt(first)
            operands, out = {"source": source}, None
            if options:
                options = options.copy()
                if takes_out:
                    out = options.pop("out", None)
                for name in scales:
                    if (value := options.get(name)) is not None:
                        options[name] = bind_scale(name, value, scales[name], library, operands)
                if takes_rounding and type(options.get("rounding")) is Stochastic:
                    options["rounding"] = bind_seed(options["rounding"], library, operands)
            needs_find: object
            # Most calls name their formats by strings, and a small one would notice the cost of `find`.
            try:
                plan, needs_find = by_equality(library, source.dtype, source.shape, strides, *arguments, **options)
            except TypeError:
                needs_find = True
            if needs_find:
                plan = cache.find(library, source.dtype, source.shape, strides, *arguments, **options)
            return plan.execute(operands, first, out)

        (result_type,) = get_args(signature.return_annotation)
        call = Call(signature.replace(return_annotation=result_type), direct, passes_gradient)
        return public_function(make_plan, call)

    return decorate


def backend_for(library: Library, name: str | None) -> Backend[Any] | None:
    """None for arrays that have a shape and no values. Their lengths may be symbols, so a plan must stop here."""
    if library.holds_values:
        return select_backend(name, library.device)
    if name is not None:
        one_of("backend", name, BACKENDS, " or None")
    return None


def prepare(backend: Backend[Any], library: Library, launch: Launch) -> Run:
    return backend.prepare(launch, library) if launch.elements else skip


def skip(operands: Operands) -> None:
    """The launch of an empty array."""
