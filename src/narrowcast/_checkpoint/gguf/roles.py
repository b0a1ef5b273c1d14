"""What each tensor of a GGUF file is. Every architecture names them alike there."""

from collections.abc import Mapping

from narrowcast._checkpoint.gguf.metadata import EMBEDDING, HEAD
from narrowcast._checkpoint.gguf.mixes import is_quantizable
from narrowcast._checkpoint.models.model import Model, Role
from narrowcast._checkpoint.sources.gguf_files import GgufSource
from narrowcast._checkpoint.sources.source import Source
from narrowcast._checkpoint.tensors.tensor import Tensor

_BY_NAME = {EMBEDDING: Role.EMBEDDING, HEAD: Role.HEAD}


class _GgufModel(Model):
    def role(self, tensor: Tensor) -> Role:
        if tensor.name in _BY_NAME:
            return _BY_NAME[tensor.name]
        if tensor.name.endswith("ffn_gate_inp.weight"):
            return Role.ROUTER
        if not is_quantizable(tensor.name, tensor.shape):
            return Role.OTHER
        if len(tensor.shape) == 3 and tensor.name.endswith("_exps.weight"):
            return Role.EXPERTS
        return Role.LINEAR if len(tensor.shape) == 2 else Role.OTHER

    def is_transposed(self, tensor: Tensor) -> bool:
        return False


def model_of(source: Source, tensors: Mapping[str, Tensor]) -> Model:
    has_gguf_names = isinstance(source, GgufSource) and source.config is None
    return (_GgufModel if has_gguf_names else Model)(source, tensors)
