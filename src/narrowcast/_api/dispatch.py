"""The door of every public call. It sends the call to `_torch` if torch must trace it or record its gradient.

`torch.compile` reads this code, so the way to the operator must stay plain Python that writes to no cache.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple, TypeAlias, TypeVar, cast, get_origin

from narrowcast import _hooks
from narrowcast._arrays.adoption import adapter_name

_Function = TypeVar("_Function", bound=Callable[..., Any])
_ABSENT = object()

Direct: TypeAlias = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]
"""Does a call's work, unseen by torch. It takes the first argument, the other positional ones, and the keywords."""


class Call(NamedTuple):
    signature: inspect.Signature
    direct: Direct
    passes_gradient: bool
    """Whether the result's gradient goes straight through to the first argument."""


CALLS: dict[str, Call] = {}
"""By name. `_torch` makes an operator of each."""


def is_compiling() -> bool:
    """Whether `torch.compile` is reading this, rather than Python running it."""
    # While torch is still being imported, the module may lack the function.
    test = getattr(sys.modules.get("torch.compiler"), "is_dynamo_compiling", None)
    return test is not None and test()


# torch reads this in place of the body, where its walk of `sys.modules` would fail if another thread imported.
is_compiling._torchdynamo_inline = lambda: True  # type: ignore[attr-defined]


class _Tests(dict[type, Callable[[Any], bool] | None]):
    """For each type of first argument, the test of whether torch must see the call. None if it never must."""

    def __missing__(self, kind: type) -> Callable[[Any], bool] | None:
        test = _hooks.torch_routing().watcher(kind) if adapter_name(kind) == "torch" else None
        return self.setdefault(kind, test)


is_watched = _Tests()


def _without_tags(signature: inspect.Signature) -> inspect.Signature:
    """What `help` shows. The tags of `Annotated` are for `planned` and `_torch`."""
    parameters = [
        parameter.replace(annotation=Any) if get_origin(parameter.annotation) is Annotated else parameter
        for parameter in signature.parameters.values()
    ]
    return signature.replace(parameters=parameters)


def public_function(declared: Callable[..., Any], call: Call) -> Callable[..., Any]:
    """What users call. It has the name and the docstring of `declared`."""
    name, direct = declared.__name__, call.direct
    first_name = next(iter(call.signature.parameters))
    CALLS[name] = call

    @functools.wraps(declared)
    def function(first: Any = _ABSENT, /, *arguments: Any, **options: Any) -> Any:
        if first is _ABSENT:
            if first_name not in options:
                # Called so that Python raises its usual TypeError for a missing argument.
                return declared(**options)
            first = options.pop(first_name)
        if is_compiling() or ((test := is_watched[type(first)]) and test(first)):
            return _hooks.torch_routing().route(name, first, arguments, options)
        return direct(first, arguments, options)

    function.__signature__ = _without_tags(call.signature)  # type: ignore[attr-defined]
    function.__annotations__ = declared.__annotations__ | {"return": call.signature.return_annotation}
    return function


def dispatched(body: _Function) -> _Function:
    """Makes a public call of a function that does its own work. Most calls are `planned` instead."""

    def direct(first: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        return body(first, *arguments, **options)

    return cast(_Function, public_function(body, Call(inspect.signature(body), direct, passes_gradient=False)))
