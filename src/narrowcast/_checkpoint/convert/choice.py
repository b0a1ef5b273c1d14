"""Choosing the tensors to convert, and how."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from narrowcast._checkpoint.checkpoint import Checkpoint
from narrowcast._checkpoint.convert.keeping import kept_scale_format
from narrowcast._checkpoint.convert.target import Scaling
from narrowcast._checkpoint.convert.transfer import Transfer
from narrowcast._checkpoint.header import DTYPE_FORMATS, FORMAT_DTYPES, Entry
from narrowcast._checkpoint.layouts.base import UnfitError
from narrowcast._checkpoint.models.model import Model, Role, fused_group
from narrowcast._checkpoint.storage import Storage, shared_scheme
from narrowcast._checkpoint.tensors import Tensor, whole
from narrowcast._formats import Format, is_wide


class Chooser:
    def __init__(self, target: Format | Scaling, model: Model, skip: Sequence[str], only: Sequence[str]) -> None:
        self._target, self._model, self._skip, self._only = target, model, skip, only
        self._is_wide = isinstance(target, Format) and is_wide(target)
        self.left_wide: dict[str, str] = {}

    def transfers(self, checkpoint: Checkpoint) -> list[Transfer]:
        transfers, converted = [], 0
        for tensor in checkpoint.tensors.values():
            try:
                transfer = self._converted(tensor) if self._is_chosen(tensor) else None
            except UnfitError as reason:
                self.left_wide[tensor.name], transfer = str(reason), None
            converted += bool(transfer)
            transfers.append(transfer or self._unconverted(tensor))
        if not converted:
            raise checkpoint.source.fault(f"has nothing to convert: {self._why_nothing()}")
        return _with_fused_groups(transfers)

    def _why_nothing(self) -> str:
        for name, reason in self.left_wide.items():
            return f"all {len(self.left_wide)} chosen tensors must stay wide; for {name}, {reason}"
        if self._only or self._skip:
            return "--only and --skip leave no float tensor (a glob must match a whole name)"
        if self._is_wide:
            return "it holds no float tensor"
        return "no tensor looks like a linear layer's weight or like experts; choose some with --only"

    def _is_chosen(self, tensor: Tensor) -> bool:
        if tensor.format is None or matches(tensor.name, self._skip) or not (tensor.size or self._is_wide):
            return False
        if self._only:
            return matches(tensor.name, self._only)
        return self._is_wide or bool(tensor.scheme) or self._model.role(tensor) in (Role.LINEAR, Role.EXPERTS)

    def _unconverted(self, tensor: Tensor) -> Transfer:
        """As it is, unless the output could not describe it: scaled, or bare codes among scaled ones."""
        target, data = self._target, tensor.pieces[0].data
        is_narrow_matrix = tensor.format and data.bits <= 8 and len(tensor.shape) > 1
        if tensor.scheme or tensor.format != data.float_format or (is_narrow_matrix and isinstance(target, Scaling)):
            return _cast(tensor, target if isinstance(target, Format) and self._is_wide else self._model.format)
        return Transfer("copy", tensor, _unscaled(tensor, data.dtype))

    def _converted(self, tensor: Tensor) -> Transfer:
        target, model = self._target, self._model
        if isinstance(target, Format):
            if (tensor.shape or (1,))[-1] * target.bits % 8:
                raise UnfitError(f"its rows do not fill whole bytes in {target.name}")
            return _cast(tensor, target)
        layout = target.layout
        scheme = layout.adapt(target.scheme, model.format)
        assert scheme
        if model.role(tensor) == Role.EXPERTS and not (layout.loads_experts(model) or tensor.scheme or self._only):
            hint = "use --to mxfp4 --layout gpt-oss, or " if model.is_gpt_oss else ""
            raise UnfitError(
                f"transformers could not load this model's experts from the {layout.name} layout "
                f"({hint}choose them with --only to convert them all the same)"
            )
        result = layout.arrange(tensor, scheme, model)
        if scale := kept_scale_format(tensor, result, scheme):
            kept = shared_scheme(scheme.element, scheme.block, scale, two_level=scheme.two_level)
            return Transfer("keep codes", tensor, layout.arrange(tensor, kept, model))
        return Transfer("quantize", tensor, result, scheme, target.rule)


def matches(name: str, globs: Sequence[str]) -> bool:
    return any(name == glob or fnmatchcase(name, glob) for glob in globs)


def _unscaled(tensor: Tensor, dtype: str) -> Tensor:
    entry = Entry(tensor.name, dtype, tensor.shape)
    return whole(Storage(tensor.name, tensor.shape, entry, DTYPE_FORMATS.get(dtype)))


def _cast(tensor: Tensor, format: Format) -> Transfer:
    dtype = FORMAT_DTYPES[format]
    is_same = not tensor.scheme and tensor.pieces[0].data.float_format == format
    return Transfer("copy" if is_same else "cast", tensor, _unscaled(tensor, dtype))


def _with_fused_groups(transfers: list[Transfer]) -> list[Transfer]:
    groups, result = defaultdict(list), list(transfers)
    for index, transfer in enumerate(transfers):
        if transfer.scheme and transfer.scheme.two_level:
            groups[fused_group(transfer.source.name)].append(index)
    for indexes in groups.values():
        fused = tuple(transfers[index].source for index in indexes)
        for index in indexes:
            result[index] = replace(transfers[index], fused=fused)
    return result
