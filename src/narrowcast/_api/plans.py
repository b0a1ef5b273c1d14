"""A plan is a call with everything settled but the arrays. Plans are cached on the raw arguments, so that a repeated
call costs little more than its allocation and its launch.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar, cast

from narrowcast import _settings
from narrowcast._api.arguments import one_of
from narrowcast._api.results import Result
from narrowcast._arrays.library import Array, Library, Shape
from narrowcast._backends.base import Backend, Run
from narrowcast._backends.selection import BACKENDS, select_backend
from narrowcast._kernels.elements import ElementWork
from narrowcast._kernels.planning import plan_elements
from narrowcast._kernels.work import Launch
from narrowcast._spec.schemes import format_names

_Arguments = ParamSpec("_Arguments")
_Plan = TypeVar("_Plan")


def planner(make: Callable[_Arguments, _Plan]) -> Callable[_Arguments, _Plan]:
    uncached = cast(Callable[..., _Plan], make)

    @functools.lru_cache(maxsize=2048, typed=True)
    def by_equality(*arguments: Any) -> tuple[_Plan, list[tuple[int, Any]]]:
        """The plan, and the formats and schemes from which it took its names, each with its position."""
        records = [(position, argument) for position, argument in enumerate(arguments) if format_names([argument])]
        return uncached(*arguments), records

    @functools.lru_cache(maxsize=2048, typed=True)
    def by_names(names: tuple[str, ...], *arguments: Any) -> _Plan:
        return uncached(*arguments)

    _settings.on_reload += [by_equality.cache_clear, by_names.cache_clear]

    @functools.wraps(make, updated=())
    def plan(*arguments: Any) -> _Plan:
        try:
            found, records = by_equality(*arguments)
            for position, record in records:
                # An equal record may have other names. Most calls pass the same object, and need not look.
                if arguments[position] is not record:
                    return by_names(format_names(arguments), *arguments)
            return found
        except TypeError:
            pass
        # Perhaps an argument had no hash. The checks say what is wrong with it.
        return uncached(*arguments)

    return cast(Callable[_Arguments, _Plan], plan)


def backend_for(library: Library, name: str | None) -> Backend[Any] | None:
    """None for arrays that have a shape and no values. Their lengths may be symbols, so a plan must stop here."""
    if library.holds_values:
        return select_backend(name, library.cuda_device)
    if name is not None:
        one_of("backend", name, BACKENDS, " or None")
    return None


def prepare(backend: Backend[Any], library: Library, launch: Launch) -> Run:
    return backend.prepare(launch, library) if launch.elements else skip


def skip(arrays: Sequence[Array], numbers: Sequence[int]) -> None:
    """The launch of an empty array."""


class ElementPlan:
    """One kernel from one or two arrays to another. `shape` counts values."""

    def __init__(self, work: ElementWork, shape: Shape, result: Result, backend: str | None) -> None:
        self.work, self.shape, self.result = work, tuple(shape), result
        self.launch: Launch | None = None
        self.run: Run = skip
        if (chosen := backend_for(result.library, backend)) and 0 not in shape:
            self.launch = plan_elements(work, self.shape, chosen.machine)
            self.run = prepare(chosen, result.library, self.launch)
