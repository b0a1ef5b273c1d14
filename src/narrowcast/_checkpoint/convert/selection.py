"""What the options and the defaults ask for each tensor, before anything checks that it can be done."""

from dataclasses import dataclass, replace
from enum import IntEnum

from narrowcast._checkpoint.convert.component import Component
from narrowcast._checkpoint.convert.encodings import Target
from narrowcast._checkpoint.convert.request import KEEP, Override, Request
from narrowcast._checkpoint.models.fusion import Layer
from narrowcast._checkpoint.models.model import Role
from narrowcast._checkpoint.runtimes.table import RUNTIMES
from narrowcast._checkpoint.tensors.schemes import scheme_with
from narrowcast._checkpoint.tensors.tensor import Tensor
from narrowcast._spec.formats import FLOAT32, Format, is_standard_float
from narrowcast._spec.schemes import Scheme


class Cause(IntEnum):
    """What a wish comes from. Among fused tensors, the highest wins."""

    DEFAULT = 0
    WIDE_IN_SOURCE = 1
    MUST_STAY_WIDE = 2
    ONLY = 3
    SET = 4
    SKIP = 5


@dataclass(frozen=True)
class Wish:
    target: Override | None
    """None leaves the tensor wide."""
    cause: Cause = Cause.DEFAULT
    position: int = 0
    """Which `--set` it comes from."""
    reason: str | None = None
    """Why a tensor that the user might expect to be converted stays wide."""


_UNTOUCHED = Wish(None)
_SKIPPED = Wish(None, Cause.SKIP)


def is_wide_format(target: Override | None) -> bool:
    return isinstance(target, Format) and is_standard_float(target)


class Wishes:
    def __init__(self, component: Component, request: Request, target: Target, *, keeps_codes: bool) -> None:
        self._component, self._model, self._request, self._target = component, component.model, request, target
        self._chosen = Wish(target)
        # With no runtime named, the output must not be misread by any.
        self._runtimes = [request.runtime.name] if request.runtime else list(RUNTIMES)
        is_described = bool(component.source.quantization)
        self._follows_source = is_described and (keeps_codes or bool(request.runtime))
        self._named = self._named_wishes()

    def _named_wishes(self) -> dict[str, Wish]:
        """The wishes of `--only`, `--set` and `--skip`. Each overwrites those before it."""
        component, request = self._component, self._request
        named: dict[str, Wish] = {}
        for glob in request.only:
            names = self._meant_by_only(glob)
            named |= dict.fromkeys(names, Wish(self._target, Cause.ONLY))
        for position, (glob, target) in enumerate(request.overrides):
            named |= dict.fromkeys(self._meant_by(glob, target), Wish(target, Cause.SET, position))
        for glob in request.skip:
            named |= dict.fromkeys(component.matching(glob), _SKIPPED)
        return named

    def _meant_by_only(self, glob: str) -> set[str]:
        """With no runtime named, `--only` takes routers, towers and embeddings at its word."""
        if self._request.runtime:
            return self._meant_by(glob, self._target)
        return self._without_precise(self._component.matching(glob), self._target)

    def _without_precise(self, names: set[str], target: Target) -> set[str]:
        return {name for name in names if not self._is_too_precise(self._model.tensors[name], target)} or names

    def _meant_by(self, glob: str, target: Override) -> set[str]:
        """The matches of a glob, without those that the target would harm, unless it matches no others.

        So `*.mlp.*` passes over a router and its bias, and `lm_head.weight` does mean the head.
        """
        names, tensors = self._component.matching(glob), self._model.tensors
        if target is KEEP:
            return names
        if is_wide_format(target):
            return self._without_precise(names, target)
        linear = {name for name in names if self._is_linear(tensors[name])}
        ordinary = {name for name in linear if not self._wide_part(tensors[name], target)}
        return ordinary or linear or {name for name in names if len(tensors[name].shape) > 1} or names

    def _is_linear(self, tensor: Tensor) -> bool:
        return self._model.role(tensor) in (Role.LINEAR, Role.EXPERTS)

    def _is_too_precise(self, tensor: Tensor, target: Target) -> bool:
        is_narrower = isinstance(target, Format) and target.bits < FLOAT32.bits
        return is_narrower and self._component.unquantized_layers.needs_float32(tensor)

    def _wide_part(self, tensor: Tensor, target: Target) -> str | None:
        # Any loader can widen a plain cast, so only a runtime that was asked for keeps layers from one.
        if not (isinstance(target, Scheme) or self._request.runtime):
            return None
        return self._component.unquantized_layers.matching_run(
            tensor, self._runtimes, target if isinstance(target, Scheme) else None
        )

    def of(self, tensor: Tensor) -> Wish:
        if tensor.format is None:
            return _UNTOUCHED
        wish = self._named.get(tensor.name) or (_UNTOUCHED if self._request.only else self._default(tensor))
        return wish if tensor.size or is_wide_format(wish.target) else _UNTOUCHED

    def _default(self, tensor: Tensor) -> Wish:
        if is_wide_format(self._target):
            if self._is_too_precise(tensor, self._target):
                return _stays_wide("its values need float32")
            return self._chosen
        if not (self._is_linear(tensor) or (tensor.scheme and not self._request.runtime)):
            return _UNTOUCHED
        if self._component.is_auxiliary:
            return _stays_wide("this component is small, and narrow weights would harm it")
        if part := self._wide_part(tensor, self._target):
            who = self._request.runtime.title if self._request.runtime else "some runtimes"
            return _stays_wide(f"{who} may build {part} without quantization")
        if self._follows_source and not tensor.scheme:
            return Wish(None, Cause.WIDE_IN_SOURCE, reason="the source's config leaves it wide")
        return self._chosen

    def of_layer(self, layer: Layer, *, moves_together: bool) -> list[Wish]:
        """The wishes for a layer's tensors. What must stay wide always takes the rest of its layer along."""
        wishes = [self.of(tensor) for tensor in layer.tensors]
        if len(wishes) == 1:
            return wishes
        strongest = max(wishes, key=lambda wish: (wish.cause, wish.position))
        is_binding = strongest.cause == Cause.MUST_STAY_WIDE or (moves_together and strongest.cause != Cause.DEFAULT)
        # A wide target has nothing that fusing could break.
        if not is_binding or (strongest.reason and is_wide_format(self._target)):
            return wishes
        follower = replace(strongest, reason=strongest.reason and "it is fused with a layer that stays wide")
        return [wish if wish.reason and strongest.reason else follower for wish in wishes]


def _stays_wide(reason: str) -> Wish:
    return Wish(None, Cause.MUST_STAY_WIDE, reason=reason)


def kept_scheme(tensor: Tensor) -> Scheme | None:
    """The scheme that `keep` gives a tensor. Float scales of any width count as one scheme."""
    scheme = tensor.scheme
    if not scheme:
        return None
    scale = FLOAT32 if is_standard_float(scheme.scale) else scheme.scale
    if tensor.pieces[0].has_foreign_parts:
        # No layout writes such parts. The scheme without them has other codes, so `keep` is refused by its name.
        return Scheme(scheme.element, scheme.block, scale, two_level=scheme.two_level)
    return scheme_with(scheme, scale=scale)


def resolved(wish: Wish, tensor: Tensor) -> Target | None:
    return kept_scheme(tensor) if wish.target is KEEP else wish.target
