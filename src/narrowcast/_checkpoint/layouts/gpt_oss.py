"""The layout of gpt-oss: stacked experts in MXFP4, as blocks of 16 bytes with one E8M0 scale each."""

from collections.abc import Iterator
from typing import Any

from narrowcast._checkpoint.containers.base import Entry
from narrowcast._checkpoint.layouts.activations import Activations
from narrowcast._checkpoint.layouts.base import UnfitError, WritableLayout
from narrowcast._checkpoint.layouts.outcome import Outcome
from narrowcast._checkpoint.layouts.reading import companion, read_storage
from narrowcast._checkpoint.layouts.writing import check_whole_groups, new_storage
from narrowcast._checkpoint.models.model import Model, Role
from narrowcast._checkpoint.sources.source import Source
from narrowcast._checkpoint.tensors.tensor import Tensor, swapped
from narrowcast._spec.formats import E2M1, E8M0, Format
from narrowcast._spec.schemes import SCHEMES, Scheme


class GptOss(WritableLayout):
    name = "gpt-oss"
    quant_method = "mxfp4"
    part_suffixes = ("_blocks", "_scales", ".blocks", ".scales")
    holds = "mxfp4"

    def is_part(self, entry: Entry) -> bool:
        return super().is_part(entry) and entry.dtype == "uint8" and len(entry.shape) > 1

    def read(self, source: Source) -> Iterator[Tensor]:
        for data in source.entries.values():
            if self.is_part(data) and data.name.endswith("blocks"):
                stem = data.name.removesuffix("blocks")
                scales = companion(source, data, f"{stem}scales")
                if data.shape[-1] != 16 or scales.dtype not in ("uint8", E8M0.name):
                    raise data.fault("must end in an axis of 16 bytes, and have one E8M0 byte for each such block")
                shape = (*data.shape[:-2], data.shape[-2] * 32)
                storage = read_storage(stem[:-1], shape, data, E2M1, scales, [(1, 32)])
                # transformers' unquantized parameter has its inputs first. OpenAI's own files, with ".blocks", do not.
                transposed = stem.endswith("_")
                yield Tensor(storage.name, swapped(shape) if transposed else shape, (storage,), transposed)

    def adapt(self, scheme: Scheme, model_format: Format) -> Scheme | None:
        return scheme if scheme == SCHEMES["mxfp4"] else None

    def arrange(self, tensor: Tensor, scheme: Scheme, activations: Activations, model: Model) -> Tensor:
        if model.role(tensor) != Role.EXPERTS:
            raise UnfitError("the gpt-oss layout holds only stacked experts")
        transposed = not tensor.name.endswith("_weight")
        if transposed and model.is_transposed(tensor) is False:
            raise UnfitError("the gpt-oss layout holds only experts whose axes are (expert, inputs, outputs)")
        shape = swapped(tensor.shape) if transposed else tensor.shape
        check_whole_groups(shape, scheme)
        stem = tensor.name + ("_" if transposed else ".")
        data = Entry(f"{stem}blocks", "uint8", (*shape[:-1], shape[-1] // 32, 16))
        storage = new_storage(tensor.name, shape, scheme, data, {"scales": f"{stem}scales"})
        return Tensor(tensor.name, tensor.shape, (storage,), transposed)

    def config(self, outcome: Outcome) -> dict[str, Any]:
        unscaled = [*outcome.unscaled_modules, *outcome.unscaled_stacks, "lm_head"]
        return {"modules_to_not_convert": list(dict.fromkeys(unscaled))}
