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
from narrowcast._api.importance import bind_importance
from narrowcast._api.inputs import ArrayType
from narrowcast._api.scalars import SCALE_RANGES, bind_seed, scale_binder
from narrowcast._api.traced import Traced
from narrowcast._arrays.adoption import adopt_view, array_adopters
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
        """`operands` has the input as "source", and then the scalars.

        `given` is the input before any contiguous copy, to check that `out` does not overlap it.
        """


def inputs_as_given(operands: dict[str, Any], given: Any) -> list[Any]:
    """What `out` must not overlap, from the arguments of `Plan.execute`."""
    inputs = [*operands.values()]
    inputs[0] = given
    return inputs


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
            if not records or _are_the_same(records, (*arguments, *options.values()) if options else arguments):
                return found
            return self._by_names(format_names((*arguments, *options.values())), *arguments, **options)
        except TypeError:
            pass
        # Perhaps an argument had no hash. The checks say what is wrong with it.
        return self._make(*arguments, **options)


def _are_the_same(records: list[tuple[int, Any]], given: tuple[Any, ...]) -> bool:
    """An equal record may have other names. Most calls pass the same object, and need not look at them."""
    for position, record in records:  # noqa: SIM110 - a generator would double the time
        if given[position] is not record:
            return False
    return True


def planned(
    adopt: Adopter = adopt_view, passes_gradient: bool = False, in_kernel: Callable[..., Any] | None = None
) -> Callable[[Callable[_Parameters, Plan[_Result]]], Callable[_Parameters, _Result]]:
    """Makes a public call of the function that plans it. That function's signature and docstring are the call's.

    It runs only when its plan is not cached, so it sees no array or scale. Its first argument arrives as an
    `ArrayType`, a scale or a `Stochastic` as a `Scalar`, and `importance` as a `BoundImportance`. `out` goes straight
    to the plan's `execute`.

    `adopt` is for a first argument that is not an array, such as a list. `in_kernel` takes the call's place when it
    is a traced value.
    """

    def decorate(make_plan: Callable[..., Plan[_Result]]) -> Callable[..., _Result]:
        signature = inspect.signature(make_plan)
        scales = {
            name: scale_binder(name, SCALE_RANGES[parameter.annotation])
            for name, parameter in signature.parameters.items()
            if parameter.annotation in SCALE_RANGES
        }
        takes_out, takes_rounding = "out" in signature.parameters, "rounding" in signature.parameters
        binders: dict[str, Callable[[Any, Library, dict[str, Any]], Any]] = {**scales}
        if "importance" in signature.parameters:
            binders["importance"] = bind_importance

        def make(
            library: Library, dtype: Any, shape: Shape, strides: Shape | None, /, *arguments: Any, **options: Any
        ) -> Plan[_Result]:
            return make_plan(ArrayType(library, dtype, tuple(shape), strides), *arguments, **options)

        cache = _Cache(make)
        by_equality = cache.by_equality

        def direct(first: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> _Result:
            kind = type(first)
            if kind is Traced and in_kernel:
                return cast(_Result, in_kernel(first, *arguments, **options))
            library, source, strides = array_adopters.get(kind, adopt)(first)
            operands, out = {"source": source}, None
            if options:
                options = options.copy()
                if takes_out:
                    out = options.pop("out", None)
                for name in binders:
                    if (value := options.get(name)) is not None:
                        options[name] = binders[name](value, library, operands)
                if takes_rounding and type(options.get("rounding")) is Stochastic:
                    options["rounding"] = bind_seed(options["rounding"], library, operands)
            dtype, shape = source.dtype, source.shape
            # This is the usual way through `find`, whose call a small conversion would notice.
            try:
                plan, records = by_equality(library, dtype, shape, strides, *arguments, **options)
            except TypeError:
                plan = None
            if plan is None or (
                records and not _are_the_same(records, (library, dtype, shape, strides, *arguments, *options.values()))
            ):
                plan = cache.find(library, dtype, shape, strides, *arguments, **options)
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
