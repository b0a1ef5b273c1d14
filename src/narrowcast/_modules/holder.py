"""Keeping a packed weight among a module's buffers, where `state_dict`, `.to` and `torch.compile` find plain tensors.

The buffers of `weight` are `weight_data`, `weight_scales` and so on, and `weight_scheme`, which describes them. If it
has several pieces, as stacked experts do, the buffers are numbered: `down_proj_0_data`.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeAlias

import torch

from narrowcast._api.quantized import Quantized, arrays_of, unchecked_quantized
from narrowcast._arrays.torch import move
from narrowcast._modules.matrices import Matrix, Piece, Tensor
from narrowcast._modules.packed_tensor import PackedTensor, decode_all, refuse_to_write
from narrowcast._spec.serialization import spell_scheme

Buffers: TypeAlias = dict[str, Tensor]
"""A module's own `_buffers`."""

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def _arrays_of(piece: Piece) -> dict[str, Tensor]:
    return arrays_of(piece) if isinstance(piece, Quantized) else {"values": piece}


def _arrays_to_hold(piece: Piece) -> dict[str, Tensor]:
    """`load_state_dict` copies into them by value, so codes must be bytes, and no other layer's may be the same."""
    if not isinstance(piece, Quantized):
        return _arrays_of(piece)
    spans_rows = piece.scheme.block is None or piece.scheme.block[0] < 0
    held = {}
    for part, array in arrays_of(piece).items():
        if array.itemsize == 1 and array.dtype != torch.uint8:
            array = array.view(torch.uint8)
        # Slices of one Quantized share whatever spans its rows.
        held[part] = array.clone() if part == "tensor_scale" or (spans_rows and part != "data") else array
    return held


class Slot:
    """Which buffers hold one piece, and what else it takes to make the piece from them."""

    def __init__(self, prefix: str, piece: Piece) -> None:
        self.names = tuple((part, f"{prefix}_{part}") for part in _arrays_of(piece))
        """Each part, with the name of its buffer."""
        self.scheme = piece.scheme if isinstance(piece, Quantized) else None
        self.swizzled = isinstance(piece, Quantized) and piece.swizzled
        self.shape = tuple(piece.shape)
        self.last: Quantized | None = None
        """Kept because making a Quantized takes as long as calling a module."""

    def piece(self, buffers: Buffers) -> Piece:
        if torch.compiler.is_compiling() or self.scheme is None:
            return self._new_piece(buffers)
        # `functional_call` and offloading replace buffers, and tell the module nothing.
        if (last := self.last) is not None:
            for part, name in self.names:
                if getattr(last, part) is not buffers[name]:
                    break
            else:
                return last
        self.last = piece = self._new_piece(buffers)
        return piece

    def _new_piece(self, buffers: Buffers) -> Piece:
        arrays = {part: buffers[name] for part, name in self.names}
        if self.scheme is None:
            return arrays["values"]
        return unchecked_quantized(self.scheme, self.shape, arrays, self.swizzled)

    def describe(self) -> str:
        if self.scheme is None:
            return "wide"
        return spell_scheme(self.scheme) + (" swizzled" if self.swizzled else "")

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"last": None}


class _Matrices(Sequence[Matrix]):
    """Makes a matrix only when it is asked for, since a token needs few of a layer's experts."""

    def __init__(self, slots: list[list[Slot]], buffers: Buffers) -> None:
        self._slots, self._buffers = slots, buffers

    def __len__(self) -> int:
        return len(self._slots)

    def __getitem__(self, index: Any) -> Any:
        return tuple([slot.piece(self._buffers) for slot in self._slots[index]])


class HeldWeight:
    """How one packed weight lies among the buffers. Modules whose weights are tied share this record."""

    def __init__(self, name: str, tensor: PackedTensor) -> None:
        self.name = name
        self.shape, self.transposed, self.dtype = tuple(tensor.shape), tensor.transposed, tensor.dtype
        pieces = [piece for matrix in tensor.matrices for piece in matrix]
        prefixes = iter([name] if len(pieces) == 1 else [f"{name}_{number}" for number in range(len(pieces))])
        self.slots = [[Slot(next(prefixes), piece) for piece in matrix] for matrix in tensor.matrices]
        """For each matrix, those of its pieces."""
        self.holders: list[Buffers] = []
        """The buffers of each module that has this weight."""

    def _all_slots(self) -> Iterator[Slot]:
        return itertools.chain(*self.slots)

    @property
    def scheme_buffer(self) -> str:
        return f"{self.name}_scheme"

    @property
    def buffer_names(self) -> list[str]:
        return [*(name for slot in self._all_slots() for _, name in slot.names), self.scheme_buffer]

    def description(self) -> bytes:
        """The scheme of each run of pieces, and the shape. The buffers of int8 and FP8 codes look the same."""
        runs = itertools.groupby(slot.describe() for slot in self._all_slots())
        return f"{' + '.join(text for text, _ in runs)} {self.shape}".encode()

    def _description_on(self, device: Any) -> Tensor:
        return torch.tensor([*self.description()], dtype=torch.uint8, device=device)

    def mismatch(self, buffers: Buffers, state: Mapping[str, Any], prefix: str) -> str | None:
        """Why a state dict cannot be loaded, where torch itself would see no reason."""
        stored, own = state.get(prefix + self.scheme_buffer), self.description()
        if (
            stored is not None
            and stored.dtype == torch.uint8
            and not stored.is_meta
            and (described := bytes(stored.tolist())) != own
        ):
            return (
                f"scheme mismatch for {prefix}{self.name}: the checkpoint has {described.decode(errors='replace')}, "
                f"and the model has {own.decode()}."
            )
        for name in self.buffer_names:
            if (found := getattr(state.get(prefix + name), "dtype", None)) not in (None, buffers[name].dtype):
                held = buffers[name].dtype
                return f"dtype mismatch for {prefix}{name}: the checkpoint has {found}, and the model has {held}."
        return None

    def hold_in(self, buffers: Buffers, tensor: PackedTensor) -> None:
        if self.holders:
            buffers.update({name: self.holders[0][name] for name in self.buffer_names})
        else:
            for slot, piece in zip(self._all_slots(), itertools.chain(*tensor.matrices), strict=True):
                arrays = _arrays_to_hold(piece)
                buffers.update({name: arrays[part] for part, name in slot.names})
            buffers[self.scheme_buffer] = self._description_on(tensor.device)
        self.holders.append(buffers)

    def matrices(self, buffers: Buffers) -> Sequence[Matrix]:
        return _Matrices(self.slots, buffers)

    def tensor(self, buffers: Buffers) -> Tensor:
        """What model code finds under the weight's name."""
        if torch.compiler.is_compiling():
            # The compiler cannot trace a PackedTensor. It drops this decoding if only the shape or dtype is read.
            matrices = [tuple([slot.piece(buffers) for slot in slots]) for slots in self.slots]
            return decode_all(matrices, self.shape, self.transposed, self.dtype)
        device = buffers[self.scheme_buffer].device
        return PackedTensor(self.matrices(buffers), self.shape, self.transposed, self.dtype, device)

    def convert(self, buffers: Buffers, function: Callable[[Tensor], Tensor]) -> None:
        """Apply the function of a method such as `to` or `half`, without letting it change a value."""
        device = buffers[self.scheme_buffer].device
        wide = function(torch.empty(0, dtype=self.dtype, device=device))
        # `Module.type` casts even integers.
        casts_integers = function(torch.empty(0, dtype=torch.uint8, device=device)).dtype != torch.uint8
        for name in self.buffer_names:
            old = buffers[name]
            new = move(old, wide.device) if casts_integers else _apply_to_bits(function, old)
            if name == self.scheme_buffer and new is not old:
                # `to_empty` would leave it unwritten.
                new = self._description_on(new.device)
            for holder in (buffers, *self.holders):
                if holder[name] is old:
                    holder[name] = new
        self.dtype = wide.dtype
        self.forget_pieces()

    def forget_pieces(self) -> None:
        """Let go of tensors that may have been replaced, so that their memory is freed now."""
        for slot in self._all_slots():
            slot.last = None


def _apply_to_bits(function: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    bits = tensor.view(_INTEGERS[tensor.itemsize])
    result = function(bits)
    return tensor if result is bits else result.view(tensor.dtype)


def weight_property(name: str) -> property:
    return property(lambda module: module._packed[name].tensor(module._buffers))


class Holder(torch.nn.Module):  # type: ignore[misc]
    """A base of every module with packed weights. Its subclass has a `weight_property` for each."""

    _packed: dict[str, HeldWeight]

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self).get("_packed", ()):
            refuse_to_write()
        super().__setattr__(name, value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        for weight in self._packed.values():
            weight.convert(self._buffers, fn)
        converted = {id(self._buffers[name]) for weight in self._packed.values() for name in weight.buffer_names}
        for child in self.children() if recurse else ():
            child._apply(fn)
        super()._apply(lambda tensor: tensor if id(tensor) in converted else fn(tensor), recurse=False)
        return self

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        for weight in self._packed.values():
            if mismatch := weight.mismatch(self._buffers, state_dict, prefix):
                error_msgs.append(mismatch)
                return
            weight.forget_pieces()
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
