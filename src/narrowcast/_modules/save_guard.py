"""Stopping `save_pretrained` from writing a folder that nothing loads.

It would store our buffers beside a config that does not describe them, and transformers would load that with random
weights. It refuses a model whose `hf_quantizer` is not one of its own, unless only an adapter is to be saved.
"""

from types import SimpleNamespace
from typing import Any, NoReturn

from narrowcast._modules.holder import Holder


class Quantizer:
    """All that transformers reads of a model's `hf_quantizer` once the model is loaded."""

    quantization_config = SimpleNamespace(quant_method="narrowcast")
    is_trainable = True
    is_qat_trainable = False
    is_compileable = True

    def dequantize(self, model: Any, dtype: Any = None) -> NoReturn:
        raise NotImplementedError("a packed model is not decoded in place: load the output of `convert --to bf16`")


def guard_against_saving(model: Any) -> None:
    for module in model.modules():
        is_transformers_model = any(base.__name__ == "PreTrainedModel" for base in type(module).__mro__)
        if is_transformers_model and any(isinstance(inner, Holder) for inner in module.modules()):
            module.hf_quantizer = Quantizer()
