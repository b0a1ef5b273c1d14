"""What the options and the defaults ask for each tensor, before anything checks that it can be done."""

from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property

from narrowcast._checkpoint.convert.component import Component
from narrowcast._checkpoint.convert.encodings import Encoding, layouts_for
from narrowcast._checkpoint.convert.request import KEEP, Override, Request
from narrowcast._checkpoint.models.fusion import Layer
from narrowcast._checkpoint.models.model import Role
from narrowcast._checkpoint.runtimes.table import RUNTIMES
from narrowcast._checkpoint.tensors.shared_schemes import scheme_with
from narrowcast._checkpoint.tensors.tensor import Tensor
from narrowcast._spec.formats import FLOAT32, Format, is_standard_float
from narrowcast._spec.schemes import Scheme, is_symmetric


class Cause(IntEnum):
    """What a selection comes from. Among fused tensors, the highest wins."""

    DEFAULT = 0
    UNQUANTIZED_IN_SOURCE = 1
    MUST_NOT_QUANTIZE = 2
    ONLY = 3
    SET = 4
    SKIP = 5

    @property
    def is_option(self) -> bool:
        return self in (Cause.ONLY, Cause.SET, Cause.SKIP)


@dataclass(frozen=True)
class Selection:
    """What one tensor is to become, and why."""

    encoding: Override | None
    """None if the tensor is not to be quantized or cast."""
    cause: Cause = Cause.DEFAULT
    position: int = 0
    """Which `--set` it comes from."""
    reason: str | None = None
    """Why a tensor that the user might expect to be converted is not."""


_UNTOUCHED = Selection(None)
_SKIPPED = Selection(None, Cause.SKIP)


def is_wide_format(encoding: Override | None) -> bool:
    return isinstance(encoding, Format) and is_standard_float(encoding)


class Selector:
    def __init__(self, component: Component, request: Request, encoding: Encoding, *, keeps_codes: bool) -> None:
        self._component, self._model, self._request, self._encoding = component, component.model, request, encoding
        self._chosen = Selection(encoding)
        # With no runtime named, the output must not be misread by any.
        self._runtimes = [request.runtime.name] if request.runtime else list(RUNTIMES)
        is_source_quantized = bool(component.source.quantization)
        self._follows_source = is_source_quantized and (keeps_codes or bool(request.runtime))
        """Whether the layers that the source did not quantize are left so by default."""
        self._named = self._named_selections()

    def _named_selections(self) -> dict[str, Selection]:
        """The selections of `--only`, `--set` and `--skip`. Each overwrites those before it."""
        component, request = self._component, self._request
        named: dict[str, Selection] = {}
        for glob in request.only:
            names = self._meant_by_only(glob)
            named |= dict.fromkeys(names, Selection(self._encoding, Cause.ONLY))
        named |= {name: Selection(scheme, Cause.SET, -1) for name, scheme in request.findings.raised.items()}
        for position, (glob, encoding) in enumerate(request.overrides):
            named |= dict.fromkeys(self._meant_by(glob, encoding), Selection(encoding, Cause.SET, position))
        for glob in request.skip:
            named |= dict.fromkeys(component.matching(glob), _SKIPPED)
        return named

    def _meant_by_only(self, glob: str) -> set[str]:
        """With no runtime named, `--only` selects even the routers, towers and embeddings that it matches."""
        if self._request.runtime:
            return self._meant_by(glob, self._encoding)
        return self._without_precise(self._component.matching(glob), self._encoding)

    def _without_precise(self, names: set[str], encoding: Encoding) -> set[str]:
        return {name for name in names if not self._is_too_precise(self._model.tensors[name], encoding)} or names

    def _meant_by(self, glob: str, encoding: Override) -> set[str]:
        """The matches of a glob, without those that the encoding would harm, unless it matches no others.

        So `*.mlp.*` passes over a router and its bias, and `lm_head.weight` does mean the head.
        """
        names, tensors = self._component.matching(glob), self._model.tensors
        if encoding is KEEP:
            return names
        if is_wide_format(encoding):
            return self._without_precise(names, encoding)
        linear = {name for name in names if self._is_linear(tensors[name])}
        ordinary = {name for name in linear if not self._unquantized_run(tensors[name], encoding)}
        matrices = {name for name in names if len(tensors[name].shape) > 1}
        return ordinary or linear or matrices or names

    def _is_linear(self, tensor: Tensor) -> bool:
        return self._model.role(tensor) in (Role.LINEAR, Role.EXPERTS)

    def _is_too_precise(self, tensor: Tensor, encoding: Encoding) -> bool:
        is_narrower = isinstance(encoding, Format) and encoding.bits < FLOAT32.bits
        return is_narrower and self._component.unquantized_layers.needs_float32(tensor)

    def _unquantized_run(self, tensor: Tensor, encoding: Encoding) -> str | None:
        """The run of the name, such as `vision_tower`, for which the tensor must not get the encoding."""
        # Any loader can widen a plain cast, so without --for no layer is held back from one.
        if not (isinstance(encoding, Scheme) or self._request.runtime):
            return None
        scheme = encoding if isinstance(encoding, Scheme) else None
        return self._component.unquantized_layers.matching_run(tensor, self._runtimes, scheme)

    def of(self, tensor: Tensor) -> Selection:
        if tensor.format is None:
            return _UNTOUCHED
        selection = self._named.get(tensor.name) or (_UNTOUCHED if self._request.only else self._default(tensor))
        return selection if tensor.size or is_wide_format(selection.encoding) else _UNTOUCHED

    def _default(self, tensor: Tensor) -> Selection:
        if is_wide_format(self._encoding):
            if self._is_too_precise(tensor, self._encoding):
                return _must_not_quantize("its values need float32")
            return self._chosen
        if not self._is_quantized_by_default(tensor):
            return _UNTOUCHED
        if self._component.is_auxiliary:
            return _must_not_quantize("this component is small, and narrow weights would harm it")
        if run := self._unquantized_run(tensor, self._encoding):
            who = self._request.runtime.title if self._request.runtime else "some runtimes"
            return _must_not_quantize(f"{who} may build {run} without quantization")
        if self._follows_source and not tensor.scheme:
            return Selection(None, Cause.UNQUANTIZED_IN_SOURCE, reason="the source's config does not quantize it")
        return self._chosen

    def _is_quantized_by_default(self, tensor: Tensor) -> bool:
        runtime = self._request.runtime
        if self._is_linear(tensor):
            return True
        if runtime:
            return runtime.quantizes_vocabulary and self._model.spans_vocabulary(tensor)
        return bool(tensor.scheme) and not self._leaves_its_loader

    @cached_property
    def _leaves_its_loader(self) -> bool:
        """GGUF and MLX quantize embeddings, heads and even routers as a rule, and few other loaders take those."""
        source_layout = self._component.checkpoint.layout
        if not (source_layout and source_layout.name == "mlx"):
            return self._component.is_gguf
        able = layouts_for(self._encoding) if isinstance(self._encoding, Scheme) else []
        return (self._request.layout or next(iter(able), None)) not in ("mlx", "narrowcast")

    def of_layer(self, layer: Layer, *, moves_together: bool) -> list[Selection]:
        """The selections for a layer's tensors. One that must not be quantized holds back all the others."""
        selections = [self.of(tensor) for tensor in layer.tensors]
        if len(selections) == 1:
            return selections
        strongest = max(selections, key=lambda selection: (selection.cause, selection.position))
        is_binding = strongest.cause == Cause.MUST_NOT_QUANTIZE or (moves_together and strongest.cause != Cause.DEFAULT)
        # A cast to a wide format has no scales, so fused tensors may differ.
        if not is_binding or (strongest.reason and is_wide_format(self._encoding)):
            return selections
        if not strongest.reason:
            return [strongest] * len(selections)
        follower = replace(strongest, reason="it is fused with a layer that is not quantized")
        return [selection if selection.reason else follower for selection in selections]


def _must_not_quantize(reason: str) -> Selection:
    return Selection(None, Cause.MUST_NOT_QUANTIZE, reason=reason)


def scheme_for_keep(tensor: Tensor) -> Scheme | None:
    """The scheme that `keep` gives a tensor. Float scales of any width count as one scheme."""
    scheme = tensor.scheme
    if not scheme:
        return None
    scale = FLOAT32 if is_standard_float(scheme.scale) else scheme.scale
    if tensor.pieces[0].has_foreign_parts and not is_symmetric(scheme):
        # No layout writes such zero points. The nearest scheme has other codes, so `keep` is refused by its name.
        if scheme.element.min == 0:
            return scheme_with(scheme, scale=scale, zero_point=scheme.element)
        return Scheme(scheme.element, scheme.block, scale, two_level=scheme.two_level)
    return scheme_with(scheme, scale=scale)


def resolved_encoding(selection: Selection, tensor: Tensor) -> Encoding | None:
    return scheme_for_keep(tensor) if selection.encoding is KEEP else selection.encoding
