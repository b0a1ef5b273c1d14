"""The layout of AutoGPTQ and GPTQModel. We write its tensors, with our own scales, and do not run the GPTQ method."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from narrowcast._checkpoint.containers.base import Entry
from narrowcast._checkpoint.containers.reading import read_whole
from narrowcast._checkpoint.disk.user_input import shortened
from narrowcast._checkpoint.layouts.activations import Activations
from narrowcast._checkpoint.layouts.base import FLOAT_SCALES, UnfitError, WritableLayout
from narrowcast._checkpoint.layouts.gptq_reading import (
    LayerEntries,
    are_midpoints,
    declared_sizes,
    fitting_group_size,
    has_all_bits_set,
    layer_entries,
    layer_storage,
    stored_zero_points,
)
from narrowcast._checkpoint.layouts.gptq_storage import GptqLayer, ReorderedLayer, ZeroPoints, groups_in_order
from narrowcast._checkpoint.layouts.outcome import Outcome
from narrowcast._checkpoint.layouts.reading import check_entry, linear_tensors
from narrowcast._checkpoint.layouts.writing import (
    check_whole_groups,
    is_plain_integer_scheme,
    linear_matrices,
)
from narrowcast._checkpoint.models.model import Model, Role, module_of
from narrowcast._checkpoint.sources.descriptions import objects_in
from narrowcast._checkpoint.sources.markers import GPTQ_FILE
from narrowcast._checkpoint.sources.source import Source
from narrowcast._checkpoint.tensors.shared_schemes import scheme_with, with_zero_points
from narrowcast._checkpoint.tensors.storage import Storage
from narrowcast._checkpoint.tensors.tensor import Tensor
from narrowcast._checkpoint.tensors.windows import is_oversized
from narrowcast._checkpoint.tensors.words import WORD_BITS, word_count
from narrowcast._spec.formats import FLOAT16, Format
from narrowcast._spec.schemes import FittedScheme, Scheme, is_symmetric

_WIDTHS = (2, 3, 4, 8)


class _Config(NamedTuple):
    widths: list[int]
    group_sizes: list[int]
    may_be_symmetric: bool
    is_second_version: bool
    is_from_gptqmodel: bool


class Gptq(WritableLayout):
    name = quant_method = "gptq"
    # AWQ has the same names, and nothing but a config tells how the zero points are stored.
    part_suffixes = ()
    holds = "int4_group, uint4_group, and other integers of 2, 3, 4 or 8 bits in groups or channels"
    written_parts = ("data", "scales", "zero_points")
    mixes_schemes = cuts_experts = holds_fitted = True

    def read(self, source: Source) -> Iterator[Tensor]:
        _check_format(source)
        layers = list(layer_entries(source))
        if layers:
            config = _read_config(source)
            yield from linear_tensors(source, (_read(source, layer, config) for layer in layers))

    def markers(self, source: Source) -> list[Entry]:
        """AutoGPTQ gave every layer a bias, of zeros if it had none. Strict loaders refuse a bias that they lack."""
        model = Model(source, {})
        if not model.architecture.has("unbiased") or any(model.settings("attention_bias", "mlp_bias")):
            return []
        biases = (source.entries.get(f"{layer.module}.bias") for layer in layer_entries(source))
        return [bias for bias in biases if bias and not read_whole(bias).any()]

    def may_be_default(self, scheme: Scheme) -> bool:
        return False

    def adapt(self, scheme: Scheme, model_format: Format) -> Scheme | None:
        has_integers = is_plain_integer_scheme(scheme) and scheme.element.bits in _WIDTHS
        if not (has_integers and scheme.block and scheme.block[0] == 1 and scheme.scale in FLOAT_SCALES):
            return None
        return scheme_with(scheme, scale=FLOAT16)

    def searched(self, scheme: Scheme) -> Scheme:
        """A negative scale gives a group's largest value the extra code, -8. auto-round's files have them too."""
        fitted = scheme if isinstance(scheme, FittedScheme) else scheme_with(scheme, fitted=True)
        return fitted if isinstance(fitted, FittedScheme) and fitted.can_be_fitted else scheme

    def arrange(self, tensor: Tensor, scheme: Scheme, activations: Activations, model: Model) -> Tensor:
        names, shape, transposed = linear_matrices(tensor, model)
        check_whole_groups(shape, scheme)
        if shape[0] % WORD_BITS or shape[1] % WORD_BITS:
            raise UnfitError(f"GPTQ's loaders need multiples of {WORD_BITS}, and it is {shape[0]} x {shape[1]}")
        pieces = tuple(_store(name, shape, scheme) for name in names)
        if is_oversized(pieces[0].window_sides):
            raise UnfitError("its groups are too long to be transposed: use a shorter --block")
        return Tensor(tensor.name, tensor.shape, pieces, transposed)

    def config(self, outcome: Outcome) -> dict[str, Any]:
        model, (usual, *others) = outcome.model, outcome.groups
        # Loaders take the first pattern that matches. "-:" leaves a module wide, and "+:" changes its settings.
        wide = [tensor for tensor in outcome.unscaled_matrices if model.role(tensor) in (Role.LINEAR, Role.ROUTER)]
        dynamic: dict[str, Any] = {f"-:{pattern}": {} for pattern in _patterns(outcome, wide)}
        for group in others:
            dynamic |= {f"+:{pattern}": _settings(group.scheme) for pattern in _patterns(outcome, group.tensors)}
        return {
            **_settings(usual.scheme),
            "desc_act": False,
            "lm_head": any(model.role(tensor) == Role.HEAD for tensor in outcome.scaled),
            "checkpoint_format": "gptq",
            **({"dynamic": dynamic} if dynamic else {}),
        }

    def side_documents(self, description: dict[str, Any]) -> dict[str, Any]:
        return {GPTQ_FILE: description}


def _stored_format(source: Source) -> str:
    config = source.quantization
    if config.get("is_marlin_format"):
        return "marlin"
    return str(config.get("checkpoint_format") or config.get("format") or "gptq").lower()


def _check_format(source: Source) -> None:
    if (format := _stored_format(source)) not in ("gptq", "gptq_v2"):
        raise source.fault(f"has GPTQ weights in the format {shortened(format)}, which cannot be read")


def _read_config(source: Source) -> _Config:
    config = source.quantization
    sections = [config, *objects_in(config.get("dynamic"))]
    widths = declared_sizes(source, sections, "bits")
    meta = config.get("meta")
    return _Config(
        widths,
        declared_sizes(source, [{"group_size": -1} | config, *sections], "group_size"),
        may_be_symmetric=bool(config.get("sym", True)) or any(section.get("sym") for section in sections),
        is_second_version=_stored_format(source) == "gptq_v2",
        is_from_gptqmodel=isinstance(meta, dict) and "gptqmodel" in str(meta.get("quantizer")),
    )


def _read(source: Source, layer: LayerEntries, config: _Config) -> Storage:
    outputs, bits = layer.data.shape[1], _width(layer, config)
    inputs = layer.data.shape[0] * WORD_BITS // bits
    size = fitting_group_size(layer, inputs, config.group_sizes)
    check_entry(layer.scales, [layer.scales.dtype], (layer.scales.shape[0], outputs))
    check_entry(layer.zeros, ["int32"], (layer.scales.shape[0], layer.zeros.shape[1]))

    stored, zero_points = stored_zero_points(layer), _zero_points(config, bits)
    less = 0 if config.is_second_version else 1
    is_symmetric = config.may_be_symmetric and are_midpoints(stored, bits, outputs, less=less)
    if config.may_be_symmetric and are_midpoints(stored, bits, outputs, less=1 - less):
        raise layer.zeros.fault(
            f"does not fit a symmetric layer in the format {_stored_format(source)}: "
            f"it does if the config's checkpoint_format is {'gptq_v2' if less else 'gptq'}"
        )
    storage = layer_storage(layer, (outputs, inputs), bits, size, is_symmetric=is_symmetric)
    if zero_points == ZeroPoints.LESS_ONE and not is_symmetric and has_all_bits_set(stored, bits, outputs):
        assert storage.scheme
        storage = replace(storage, scheme=with_zero_points(storage.scheme))
    return _with_groups(storage, source.entries.get(f"{layer.module}.g_idx"), zero_points)


def _width(layer: LayerEntries, config: _Config) -> int:
    words, outputs = layer.data.shape
    for bits in config.widths:
        if layer.zeros.shape[1] == word_count(outputs, bits) and words * WORD_BITS % bits == 0:
            if bits not in _WIDTHS:
                raise layer.data.fault(f"has {bits}-bit GPTQ codes, which cannot be read")
            return bits
    raise layer.zeros.fault(
        f"has shape {list(layer.zeros.shape)}, which does not fit a qweight of shape {list(layer.data.shape)} "
        f"with {' or '.join(map(str, config.widths))} bits"
    )


def _zero_points(config: _Config, bits: int) -> ZeroPoints:
    if config.is_second_version:
        return ZeroPoints.AS_THEY_ARE
    return ZeroPoints.LESS_ONE_BY_WORD if config.is_from_gptqmodel and WORD_BITS % bits == 0 else ZeroPoints.LESS_ONE


def _with_groups(storage: Storage, entry: Entry | None, zero_points: ZeroPoints) -> Storage:
    """The layer, by its `g_idx`. That has the last word, since a config's desc_act does not always reorder."""
    extras = (*storage.extras, entry) if entry else storage.extras
    if entry and entry.size:
        groups = read_whole(check_entry(entry, ["int32"], (storage.grid.columns,))).view(np.int32)
        if groups.min() < 0 or groups.max() >= storage.block_grid.columns:
            raise entry.fault(f"names a group that is not among the layer's {storage.block_grid.columns}")
        if not np.array_equal(groups, groups_in_order(len(groups), storage.sides[1])):
            return ReorderedLayer.like(storage, extras=extras, zero_points=zero_points, groups=entry)
    return GptqLayer.like(storage, extras=extras, zero_points=zero_points)


def _store(name: str, shape: tuple[int, ...], scheme: Scheme) -> Storage:
    assert scheme.block
    module, (outputs, inputs), bits, size = module_of(name), shape, scheme.element.bits, scheme.block[1]
    groups = 1 if size < 0 else inputs // size
    layer = LayerEntries(
        module,
        Entry(f"{module}.qweight", "int32", (word_count(inputs, bits), outputs)),
        Entry(f"{module}.qzeros", "int32", (groups, word_count(outputs, bits))),
        Entry(f"{module}.scales", scheme.scale.name, (groups, outputs)),
    )
    storage = layer_storage(layer, (outputs, inputs), bits, size, is_symmetric=is_symmetric(scheme))
    extras = (*storage.extras, Entry(f"{module}.g_idx", "int32", (inputs,)))
    return GptqLayer.like(storage, extras=extras, zero_points=ZeroPoints.LESS_ONE)


def _settings(scheme: Scheme) -> dict[str, Any]:
    assert scheme.block
    return {"bits": scheme.element.bits, "group_size": scheme.block[1], "sym": is_symmetric(scheme)}


def _patterns(outcome: Outcome, tensors: list[Tensor]) -> list[str]:
    """One for each of the tensors' modules, under every name that a runtime gives it."""
    return [f"{re.escape(name)}$" for tensor in tensors for name in outcome.runtime_names(tensor)]
