"""Planning one tensor's transfer by a recipe: whether its codes are kept, how it is stored, and its activations."""

from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

from narrowcast._checkpoint.containers.base import Entry
from narrowcast._checkpoint.convert.carried_scales import modules_with_input_scales
from narrowcast._checkpoint.convert.component import Component
from narrowcast._checkpoint.convert.encodings import encoding_name
from narrowcast._checkpoint.convert.kept_codes import has_same_codes, kept_scale_format
from narrowcast._checkpoint.convert.recipes import Recipe
from narrowcast._checkpoint.convert.request import KEEP
from narrowcast._checkpoint.convert.tensor_selection import Cause, Selection, resolved_encoding
from narrowcast._checkpoint.convert.transfer import Transfer
from narrowcast._checkpoint.layouts.activations import STATIC_NVFP4, WEIGHT_ONLY, Activations, dynamic_activations
from narrowcast._checkpoint.layouts.base import UnfitError, WritableLayout
from narrowcast._checkpoint.models.model import Role, module_of
from narrowcast._checkpoint.runtimes.table import RUNTIMES
from narrowcast._checkpoint.runtimes.verdicts import needs_stacks
from narrowcast._checkpoint.tensors.scheme_names import family_of
from narrowcast._checkpoint.tensors.shared_schemes import scheme_with
from narrowcast._checkpoint.tensors.storage import unscaled_storage
from narrowcast._checkpoint.tensors.tensor import Tensor, whole
from narrowcast._spec.formats import FORMATS, Format, is_standard_float
from narrowcast._spec.schemes import Scheme


class PlannedTransfer(NamedTuple):
    transfer: Transfer
    scheme: Scheme | None = None
    """As it was asked for. The transfer has it with the scale format of the layout."""
    activations: Activations = WEIGHT_ONLY


class TransferPlanner:
    def __init__(self, component: Component, recipe: Recipe) -> None:
        self._component, self._recipe = component, recipe
        self._model, self._layout = component.model, recipe.layout

    def keeps_any_codes(self, tensors: list[Tensor]) -> bool:
        encoding = self._recipe.encoding
        if not isinstance(encoding, Scheme):
            return False
        distinct = {(tensor.scheme, tensor.shape): tensor for tensor in tensors if tensor.scheme}
        for tensor in distinct.values():
            with suppress(UnfitError):
                if self._scheme_that_keeps_codes(tensor, self._adapted(encoding)):
                    return True
        return False

    def converted(self, tensor: Tensor, selection: Selection, *, may_keep: bool = True) -> PlannedTransfer:
        """Raises UnfitError if the tensor cannot be stored in the selected encoding."""
        encoding = resolved_encoding(selection, tensor)
        assert encoding
        if isinstance(encoding, Format):
            row_length = tensor.shape[-1] if tensor.shape else 1
            if row_length * encoding.bits % 8:
                raise UnfitError(f"its rows do not fill whole bytes in {encoding.name}")
            return PlannedTransfer(_cast(tensor, encoding))
        assert self._layout
        if selection.cause == Cause.DEFAULT and not (self._recipe.request.runtime or tensor.scheme):
            self._check_stack(tensor, self._layout)
        scheme = self._adapted(encoding)
        kept = self._scheme_that_keeps_codes(tensor, scheme) if may_keep else None
        if selection.encoding is KEEP and tensor.pieces[0].is_only_decoded:
            raise UnfitError("no layout is written with reordered groups, or with rows that start inside a byte")
        if selection.encoding is KEEP and not kept:
            raise UnfitError(
                f"the {self._layout.name} layout is not written with such {encoding_name(encoding)} weights"
            )
        activations = self._layout.declared(
            encoding, self._wanted_activations(tensor, encoding, keeps_codes=bool(kept))
        )
        stored = self._layout.arrange(tensor, kept or scheme, activations, self._model)
        if kept:
            return PlannedTransfer(Transfer("keep codes", tensor, stored), encoding, activations)
        searched = self._layout.searched(scheme)
        rule = self._recipe.request.rule_for(encoding, has_own_search=searched != scheme)
        if rule == "best":
            scheme = searched
        codes = self._recipe.request.findings.codes.get(tensor.name)
        transfer = Transfer("quantize", tensor, stored, scheme, rule, calibrated=codes)
        return PlannedTransfer(transfer, encoding, activations)

    def _check_stack(self, tensor: Tensor, layout: WritableLayout) -> None:
        """By default, stacked experts are not quantized if any runtime would miss them once they are cut up."""
        if self._model.role(tensor) != Role.EXPERTS or not layout.cuts_experts:
            return
        for runtime in reversed(RUNTIMES.values()):
            if needs_stacks(runtime, self._model, layout.name):
                is_gpt_oss = self._model.architecture.has("interleaved_experts")
                hint = "use --to mxfp4 --layout gpt-oss" if is_gpt_oss else "name another runtime with --for"
                raise UnfitError(
                    f"{runtime.title} could not load this model's experts from the {layout.name} layout "
                    f"({hint}, or choose them with --only to convert them all the same)"
                )

    def _adapted(self, scheme: Scheme) -> Scheme:
        adapted = self._layout and self._layout.adapt(scheme, self._model.format)
        assert adapted
        return adapted

    def _scheme_that_keeps_codes(self, tensor: Tensor, scheme: Scheme) -> Scheme | None:
        """The scheme with the scale format that holds the source's scales, if the codes can stay as they are."""
        if not has_same_codes(tensor, scheme):
            return None
        assert self._layout
        scale = kept_scale_format(tensor, self._layout.arrange(tensor, scheme, WEIGHT_ONLY, self._model), scheme)
        return scheme_with(scheme, scale=scale) if scale else None

    def _wanted_activations(self, tensor: Tensor, scheme: Scheme, *, keeps_codes: bool) -> Activations:
        policy = self._recipe.activations
        # An embedding's inputs are indices.
        if policy == "none" or self._model.role(tensor) == Role.EMBEDDING:
            return WEIGHT_ONLY
        request = self._recipe.request
        is_measured = request.calibration and request.runtime and request.runtime.is_engine and not keeps_codes
        if is_measured and family_of(scheme) == "nvfp4":
            return STATIC_NVFP4
        inherited = self._inherited_activations(tensor) if keeps_codes else WEIGHT_ONLY
        is_unset_8_bit = inherited == WEIGHT_ONLY and scheme.element.bits == 8
        if policy == "dynamic" or (policy == "source or 8-bit" and is_unset_8_bit):
            return dynamic_activations(scheme) or inherited
        return inherited

    def _inherited_activations(self, tensor: Tensor) -> Activations:
        activations = self._component.source_activations[tensor.name]
        has_scales = all(module_of(piece.name) in self._calibrated_modules for piece in tensor.pieces)
        return activations if activations.kind != "static" or has_scales else WEIGHT_ONLY

    @cached_property
    def _calibrated_modules(self) -> set[str]:
        return modules_with_input_scales(self._component.checkpoint)

    def unconverted(self, tensor: Tensor) -> Transfer:
        """A copy, or else a cast to a wide format if the output's config could not describe the tensor as it is."""
        data = tensor.pieces[0].data
        is_packed_in_bytes = tensor.format != data.float_format
        # Beside scaled weights, a loader would take a narrow matrix for codes that have lost their scales.
        looks_scaled = self._layout and tensor.format and data.bits <= 8 and len(tensor.shape) > 1
        if not (tensor.scheme or is_packed_in_bytes or looks_scaled):
            return Transfer("copy", tensor, _unscaled(tensor, data.dtype))
        encoding = self._recipe.encoding
        if isinstance(encoding, Format) and is_standard_float(encoding):
            return _cast(tensor, encoding)
        return _cast(tensor, self._model.format)


def _unscaled(tensor: Tensor, dtype: str) -> Tensor:
    entry = Entry(tensor.name, dtype, tensor.shape)
    return whole(unscaled_storage(tensor.name, tensor.shape, entry, FORMATS.get(dtype)))


def _cast(tensor: Tensor, format: Format) -> Transfer:
    is_same = not tensor.scheme and tensor.pieces[0].data.float_format == format
    return Transfer("copy" if is_same else "cast", tensor, _unscaled(tensor, format.name))
