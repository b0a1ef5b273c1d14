"""The FP8 layout of Mistral's own files, for reading: a `qscale_weight` that multiplies."""

from collections.abc import Iterator

from narrowcast._checkpoint.layouts.base import Layout
from narrowcast._checkpoint.layouts.reading import companion, declared_block, read_storage
from narrowcast._checkpoint.sources.source import Source
from narrowcast._checkpoint.tensors.shared_schemes import BlockShape
from narrowcast._checkpoint.tensors.tensor import Tensor, whole
from narrowcast._spec.formats import E4M3


class Mistral(Layout):
    name = "mistral"
    # Its params.json stands for the same config as DeepSeek's, and the tensors' names tell the two apart.
    quant_method = "fp8"
    part_suffixes = (".qscale_weight",)

    def read(self, source: Source) -> Iterator[Tensor]:
        size = source.quantization.get("weight_block_size")
        blocks: list[BlockShape] = [declared_block(size, source)] if size else [None, (1, -1)]
        for name, data in source.entries.items():
            if name.endswith(".weight") and data.dtype == E4M3.name:
                scales = companion(source, data, f"{name.removesuffix('weight')}qscale_weight")
                yield whole(read_storage(name, data.shape, data, E4M3, scales, blocks))
