"""`quantize_model`."""

import warnings
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import TypeVar

import torch

from narrowcast._api.arguments import one_of
from narrowcast._api.blocks import quantize
from narrowcast._checkpoint.disk.user_input import checked_globs
from narrowcast._checkpoint.models.architectures import Architecture
from narrowcast._modules.matrices import COMPUTE_DTYPES, Tensor
from narrowcast._modules.packed_tensor import PackedTensor
from narrowcast._modules.packing import Module, Place, is_conv1d, pack, places_of_parameters, rewritten_finder
from narrowcast._modules.save_guard import guard_against_saving
from narrowcast._spec.schemes import Scheme, get_scheme, rules_for

_Model = TypeVar("_Model")


def quantize_model(
    model: _Model, scheme: Scheme | str, *, rule: str | None = None, skip: str | Iterable[str] = ()
) -> _Model:
    """Quantize the weights of a model's linear layers and stacked experts, in place, and return the model.

    `skip` has globs, each for the whole name of a weight or of its module. A weight that is tied to one which stays
    wide, as an output head often is to the embedding, stays wide too. If this raises, the model is as it was.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    scheme, globs = get_scheme(scheme), checked_globs("skip", skip)
    if rule is not None:
        one_of("rule", rule, rules_for(scheme))
    parameters = list(places_of_parameters(model))
    for glob in globs:
        if not any(_matches(glob, place) for _, places in parameters for place in places):
            warnings.warn(f"skip: {glob} matches no weight (a glob must match a whole name)", stacklevel=2)

    configs = [getattr(module, "config", None) for module in model.modules()]
    is_rewritten = rewritten_finder(Architecture({str(getattr(config, "model_type", "")) for config in configs}, ()))

    # Everything that can fail, for want of memory say, comes before the first change to the model.
    quantized = []
    for weight, places in parameters:
        is_skipped = any(_matches(glob, place) for glob in globs for place in places) or is_rewritten(places[0].path)
        if is_skipped or not _is_ordinary(weight):
            continue
        orders = {_is_transposed(weight, place) for place in places}
        if None in orders or len(orders) > 1:
            continue
        if weight.dtype not in COMPUTE_DTYPES:
            raise TypeError(
                f"{places[0].path} is {weight.dtype}, and packed layers compute in float32, float16 or bfloat16: "
                "cast the model first"
            )
        try:
            quantized.append((_quantize(weight.detach(), bool(orders.pop()), scheme, rule), places))
        except Exception as error:
            error.add_note(f"This was while quantizing {places[0].path}. The model has not been changed.")
            raise
    if not quantized:
        warnings.warn("quantize_model found no weight to quantize", stacklevel=2)
    for tensor, places in quantized:
        pack(tensor, places)
    guard_against_saving(model)
    return model


def _matches(glob: str, place: Place) -> bool:
    return any(name == glob or fnmatchcase(name, glob) for name in (place.path, place.module_path))


def _is_ordinary(weight: Tensor) -> bool:
    """Whether it is neither lazy, nor sharded, nor quantized by another library."""
    return type(weight) is torch.nn.Parameter and weight.is_floating_point() and weight.itemsize > 1


def _is_transposed(weight: Tensor, place: Place) -> bool | None:
    """Whether the weight's last axes are (inputs, outputs). None if it is no weight of a linear layer or of experts."""
    module = place.module
    if place.name == "weight" and isinstance(module, torch.nn.Linear):
        return False
    if place.name == "weight" and is_conv1d(module):
        return True
    if type(module).__name__.endswith("Experts") and weight.ndim == 3 and place.name.endswith(("_proj", "weight")):
        return _has_transposed_experts(module)
    return None


def _has_transposed_experts(module: Module) -> bool:
    if hasattr(module, "is_transposed"):
        return bool(module.is_transposed)
    # Llama 4 does not say. Gate and up have twice as many outputs as down has inputs, in only one of the orders.
    if hasattr(module, "gate_up_proj") and hasattr(module, "down_proj"):
        _, down_inputs, down_outputs = module.down_proj.shape
        return bool(module.gate_up_proj.shape[1:] == (down_outputs, 2 * down_inputs))
    return False


def _quantize(weight: Tensor, transposed: bool, scheme: Scheme, rule: str | None) -> PackedTensor:
    """Blocks run along the inputs, and each expert has its own tensor scale, as in the converter's output."""
    wide_matrices = [weight] if weight.ndim == 2 else weight.unbind()
    matrices = [(quantize(matrix, scheme, rule=rule, axis=-2 if transposed else -1),) for matrix in wide_matrices]
    return PackedTensor(matrices, weight.shape, transposed, weight.dtype, weight.device)
