"""Choosing the type of each tensor of a GGUF file, by the mix, the options and the source."""

from collections import defaultdict
from collections.abc import Collection

from narrowcast._checkpoint.containers.gguf_types import PLAIN_TYPES
from narrowcast._checkpoint.convert.component import Component
from narrowcast._checkpoint.convert.gguf_contents import Contents
from narrowcast._checkpoint.convert.gguf_request import type_of
from narrowcast._checkpoint.convert.kept_codes import has_same_codes
from narrowcast._checkpoint.convert.request import KEEP, Request
from narrowcast._checkpoint.gguf.families import ARCHITECTURES
from narrowcast._checkpoint.gguf.metadata import architecture_of
from narrowcast._checkpoint.gguf.mixes import (
    IN_PLACE_OF_FP4,
    MIXES,
    fitting_type,
    is_quantizable,
    mixed_types,
    takes_tensor_scale,
)
from narrowcast._checkpoint.gguf.storage import UndecodedStorage
from narrowcast._checkpoint.tensors.scheme_names import stored_encoding_name
from narrowcast._checkpoint.tensors.tensor import Tensor
from narrowcast._errors import CheckpointError
from narrowcast._spec.formats import is_standard_float
from narrowcast._spec.ggml import GGML_TYPES


def keeps_codes(tensor: Tensor, type: str) -> bool:
    """Whether the tensor's codes mean the same in a type, each of whose blocks lies under one of the tensor's scales.

    Float scales are then rounded to float16, which loses far less than new codes would.
    """
    if type not in GGML_TYPES or tensor.transposed:
        return False
    origin, scheme = tensor.scheme, GGML_TYPES[type].scheme
    if not (origin and origin.block and has_same_codes(tensor, scheme)):
        return False
    if origin == scheme:
        return True
    rows, columns = tensor.pieces[0].sides
    has_float_scales = is_standard_float(origin.scale) and is_standard_float(scheme.scale)
    return has_float_scales and rows == 1 and columns % GGML_TYPES[type].length == 0


def chosen_mix(request: Request, contents: Contents) -> str:
    """For a kind of scheme: the mix that keeps the source's codes, or else the first that llama.cpp surely runs."""
    for mix in request.mixes:
        if any(keeps_codes(tensor, mix) for tensor, _ in contents.tensors):
            return mix
    is_known = architecture_of(contents.metadata) in ARCHITECTURES
    return next((mix for mix in request.mixes if is_known or mix != "nvfp4"), request.mixes[0])


class TypeChoice:
    """`types` has the type for each tensor of the file that is converted. The others stay as they are in the source."""

    def __init__(self, component: Component, request: Request, contents: Contents, mix: str) -> None:
        self._component, self._request, self._mix, self._shapes = component, request, mix, contents.shapes
        self._sources: dict[str, list[Tensor]] = defaultdict(list)
        """What each tensor of the file is made of. Only a stack of experts may have several."""
        for tensor, placement in contents.tensors:
            component.aliases[tensor.name] = tuple(dict.fromkeys(slot.name for slot in placement.slots))
            for name in component.aliases[tensor.name]:
                self._sources[name].append(tensor)
        self._by_mix = mixed_types(mix, self._shapes, contents.metadata)
        self.not_quantized: dict[str, str] = {}
        self.moved_together: dict[str, None] = {}
        """These two have the source's names."""
        self.fallbacks: dict[str, str] = {}
        """The type that was wanted, where it does not fit the tensor's width."""
        self.newly_scaled: list[str] = []
        """Those that get an NVFP4 tensor scale, and did not have one in a GGUF source."""
        self.types: dict[str, str] = {}
        for name, type in self._wanted().items():
            self._settle(name, type)

    def _wanted(self) -> dict[str, str]:
        request = self._request
        wanted = {} if request.only else self._defaults()
        for glob in request.only:
            wanted |= {name: self._by_mix.get(name) or self._plain_type(name) for name in self._meant_by(glob)}
        for source, scheme in request.findings.raised.items():
            wanted |= dict.fromkeys(self._component.aliases[source], type_of(scheme) or self._mix)
        for glob, override in request.overrides:
            for name in self._meant_by(glob, wanted):
                type = self._kept_type(name) if override is KEEP else type_of(override)
                wanted.pop(name, None)
                if type:
                    wanted[name] = type
        for glob in request.skip:
            for name in self._meant_by(glob, wanted):
                wanted.pop(name, None)
        return wanted

    def _defaults(self) -> dict[str, str]:
        types = {name: type for name, type in self._by_mix.items() if self._holds_floats(name)}
        if self._component.is_gguf:
            return types | self._gguf_exceptions(types)
        # A head or an embedding that has the target's codes already would only lose by another type.
        types |= {name: self._mix for name in types if self._can_keep(name, self._mix)}
        keeps_any = any(keeps_codes(self._sources[name][0], type) for name, type in types.items())
        is_quantized_twice = self._component.source.quantization and MIXES[self._mix].type in GGML_TYPES
        if is_quantized_twice and (keeps_any or self._request.runtime):
            for name in [name for name in types if not any(tensor.scheme for tensor in self._sources[name])]:
                del types[name]
                self._leave(name, "the source's config does not quantize it")
        return types

    def _gguf_exceptions(self, types: dict[str, str]) -> dict[str, str]:
        """Where the types in a GGUF source count for more than the mix's rules."""
        if self._mix in ("nvfp4", "mxfp4"):
            # Whoever made the file found a place for its 4-bit floats, even where we know of none.
            return {name: self._mix for name in types if self._stored_type(name) == self._mix}
        if self._mix not in PLAIN_TYPES:
            return {}
        # A wide target decodes everything. What llama.cpp would not quantize, it may need in float32.
        others = (name for name in self._sources if name not in types)
        return {name: "float32" for name in others if self._stored_type(name) not in PLAIN_TYPES}

    def _can_keep(self, name: str, type: str) -> bool:
        if type == "nvfp4" and self._by_mix[name] != type:
            return False  # llama.cpp would not apply its tensor scale
        return all(keeps_codes(tensor, type) for tensor in self._sources[name])

    def _holds_floats(self, name: str) -> bool:
        piece = self._sources[name][0].pieces[0]
        return piece.format is not None or isinstance(piece, UndecodedStorage)

    def _stored_type(self, name: str) -> str:
        return self._sources[name][0].pieces[0].data.dtype

    def _plain_type(self, name: str) -> str:
        type = MIXES[self._mix].type
        return IN_PLACE_OF_FP4 if type == "nvfp4" and not takes_tensor_scale(name, self._shapes) else type

    def _kept_type(self, name: str) -> str | None:
        tensor = self._sources[name][0]
        if self._component.is_gguf or not tensor.scheme:
            return None
        for type in GGML_TYPES:
            if keeps_codes(tensor, type) and fitting_type(type, tensor.shape) == type:
                return type
        raise tensor.pieces[0].data.fault(
            f"cannot be kept as it is: GGUF has no type for {stored_encoding_name(tensor)}"
        )

    def _meant_by(self, glob: str, chosen: Collection[str] = ()) -> list[str]:
        """The file's tensors that a glob matches.

        It passes over routers and the like, unless it matches no others, or they have been `chosen` already.
        """
        matches = self._component.matching(glob)
        names = [
            name
            for name, sources in self._sources.items()
            if any(tensor.name in matches for tensor in sources) and self._holds_floats(name)
        ]
        usual = [name for name in names if is_quantizable(name, self._shapes[name])]
        # llama.cpp needs its vectors in float32.
        meant = usual or [name for name in names if len(self._shapes[name]) > 1 and 0 not in self._shapes[name]]
        meant = list(dict.fromkeys([*meant, *(name for name in names if name in chosen)]))
        for name in meant:
            self.moved_together |= {tensor.name: None for tensor in self._sources[name] if tensor.name not in matches}
        return meant

    def _settle(self, name: str, wanted: str) -> None:
        shape = self._shapes[name]
        self.types[name] = type = fitting_type(wanted, shape)
        for tensor in self._sources[name]:
            self.not_quantized.pop(tensor.name, None)
        if type != wanted and type in PLAIN_TYPES:
            self._leave(name, f"its width, {shape[-1]}, is no multiple of 32, so it is stored as float16")
        elif type != wanted:
            self.fallbacks[name] = wanted
        if type == "nvfp4" and self._stored_type(name) != type:
            if not takes_tensor_scale(name, self._shapes):
                raise CheckpointError(
                    f"llama.cpp has no place for an NVFP4 tensor scale of {name}: give it another type"
                )
            self.newly_scaled.append(name)

    def _leave(self, name: str, reason: str) -> None:
        self.not_quantized |= {tensor.name: reason for tensor in self._sources[name]}

    def unconverted_type(self, name: str) -> str:
        """For a tensor that is not in `types`."""
        if self._component.is_gguf:
            return self._stored_type(name)
        if not is_quantizable(name, self._shapes[name]):
            return "float32"
        format, *others = {tensor.format for tensor in self._sources[name]}
        is_storable = format and not others and format.name in MIXES
        return format.name if format and is_storable else self._component.model.format.name
