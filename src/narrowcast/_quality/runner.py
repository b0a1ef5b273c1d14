"""Running a model on a device that need not hold it all.

The model's own forward pass always runs. Each of its blocks is wrapped, so that its weights come to the device only
while it is needed, and so that a pass can start at one block and stop after it.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils.checkpoint import checkpoint

from narrowcast._arrays.adoption import adopt
from narrowcast._modules.matrices import Tensor
from narrowcast._modules.packed_tensor import PackedTensor, decode_all
from narrowcast._modules.packing import Module, places_of_parameters

_RESIDENT_SHARE = 0.4
"""A model that takes less of the GPU's free memory stays there. The rest is for activations and statistics."""


def chosen_device() -> Any:
    is_nvidia = torch.version.cuda and torch.cuda.is_available()
    return torch.device("cuda", torch.cuda.current_device()) if is_nvidia else torch.device("cpu")


def quick_dtype(own: Any, device: Any) -> Any:
    """The model's own dtype, unless the device would be slower in it than in float32."""
    library, _ = adopt(torch.empty(0, device=device))
    return own if library.multiplies_quickly(own) else torch.float32


def decoded(parameter: Tensor) -> Tensor:
    if isinstance(parameter, PackedTensor):
        return decode_all(parameter.matrices, parameter.shape, parameter.transposed, parameter.dtype)
    return parameter.detach()


def blocks_of(model: Module) -> list[Module]:
    """The text model's layers: its list of modules that holds the most weights."""
    lists = [module for module in model.get_decoder().modules() if isinstance(module, torch.nn.ModuleList)]
    return list(max(lists, key=lambda each: sum(weight.numel() for weight in each.parameters()), default=[]))


class Weight(NamedTuple):
    name: str
    stored: Tensor
    places: list[tuple[Module, str]]
    block: int
    """Its block's index. One that is in no single block has the index after the last."""


def weights_of(model: Module) -> dict[str, Weight]:
    blocks = blocks_of(model)
    block_of = {id(module): index for index, block in enumerate(blocks) for module in block.modules()}
    weights = {}
    for parameter, places in places_of_parameters(model):
        name, indexes = places[0].path, {block_of.get(id(place.module)) for place in places}
        block = indexes.pop() if len(indexes) == 1 else None
        modules = [(place.module, place.name) for place in places]
        weights[name] = Weight(name, parameter, modules, len(blocks) if block is None else block)
    return weights


class _Finished(Exception):
    """Ends a forward pass early, with the output of the last block that ran."""


class Runner:
    """A context in which the model runs on `device` in `dtype`. Afterwards its weights are as they were."""

    def __init__(self, model: Module, device: Any, dtype: Any) -> None:
        self.model, self.device, self.dtype = model, device, dtype
        self.blocks, self.weights = blocks_of(model), weights_of(model)
        self.present: dict[int, tuple[str, Tensor]] = {}
        """The weights that are on the device now, with their names, by the address of each matrix in them."""
        self._by_block: list[list[Weight]] = [[] for _ in range(len(self.blocks) + 1)]
        for weight in self.weights.values():
            self._by_block[weight.block].append(weight)
        self._held: set[int] = set()
        self._only: int | None = None
        self._carried: Any = None
        self._stack = ExitStack()
        nbytes = sum(weight.stored.numel() for weight in self.weights.values()) * dtype.itemsize
        self.is_resident = device.type == "cuda" and nbytes < _RESIDENT_SHARE * torch.cuda.mem_get_info(device)[0]

    def __enter__(self) -> "Runner":
        with ExitStack() as stack:
            for module in self.model.modules():
                for name, buffer in module.named_buffers(recurse=False):
                    setattr(module, name, buffer.to(self.device))
            for index, block in enumerate(self.blocks):
                block.forward = partial(self._run_block, index, type(block).forward.__get__(block))
                stack.callback(vars(block).pop, "forward", None)
            outside = len(self.blocks)
            for index in range(outside + 1) if self.is_resident else [outside]:
                stack.enter_context(self.holding(index))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @contextmanager
    def holding(self, block: int) -> Iterator[None]:
        """Keep a block's weights on the device."""
        if block in self._held:
            yield
            return
        present: dict[int, tuple[str, Tensor]] = {}
        self._held.add(block)
        try:
            for weight in self._by_block[block]:
                values = decoded(weight.stored).to(self.device)
                values = (values.to(self.dtype) if values.is_floating_point() else values).contiguous()
                _put(weight, values)
                if values.ndim in (2, 3) and values.numel():
                    present |= dict.fromkeys(matrix_addresses(values), (weight.name, values))
            self.present |= present
            yield
        finally:
            for weight in self._by_block[block]:
                _put(weight, weight.stored)
            for address in present:
                self.present.pop(address, None)
            self._held.remove(block)

    def _run_block(self, index: int, forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        if self._only is not None and index < self._only and self._carried is not None:
            return self._carried

        def run(*arguments: Any) -> Any:
            with self.holding(index):
                return forward(*arguments, **options)

        if torch.is_grad_enabled() and index not in self._held:
            # The graph would hold a copy of every block's weights. So the backward pass runs each block again.
            output = checkpoint(run, *arguments, use_reentrant=False, preserve_rng_state=False)
        else:
            output = run(*arguments)
        if index == self._only:
            raise _Finished(output)
        return output

    def logits(self, tokens: Tensor) -> Tensor:
        return self.model(input_ids=tokens.to(self.device), use_cache=False).logits

    def run_only(self, block: int, tokens: Tensor, carried: Any) -> Any:
        """One block's output, given that of the block before. With None, the earlier blocks run too.

        The index after the last gives the logits.
        """
        self._only, self._carried = block, carried
        try:
            return self.logits(tokens)
        except _Finished as finished:
            return finished.args[0]
        finally:
            self._only = self._carried = None


def matrix_addresses(values: Tensor) -> range:
    """Of a contiguous matrix, or of each in a stack."""
    return range(values.data_ptr(), values.data_ptr() + values.nbytes, values.shape[-2:].numel() * values.itemsize)


def _put(weight: Weight, values: Tensor) -> None:
    for module, name in weight.places:
        module._parameters[name] = values
