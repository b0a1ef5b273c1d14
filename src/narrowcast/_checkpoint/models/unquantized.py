"""The tensors of a model that must not be narrowed, by the architecture table."""

import re
from collections.abc import Sequence
from functools import cached_property

from narrowcast._checkpoint.models.architectures import common, parts_pattern
from narrowcast._checkpoint.models.model import DTYPE_KEYS, Kind, Model, Role, is_in_layer, module_of
from narrowcast._checkpoint.tensors.tensor import Tensor
from narrowcast._spec.formats import E4M3, FLOAT32, is_standard_float
from narrowcast._spec.schemes import Scheme

# CLIP and its like are two towers of equal rank. This scalar compares their outputs.
_DUAL_ENCODER = re.compile(r"(.*\.)?logit_scale(_a)?")


class WideLayers:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._patterns: dict[tuple[bool, tuple[str, ...]], re.Pattern[str]] = {}

    @cached_property
    def _towers(self) -> list[str]:
        """The parts that serve a language model, such as a vision tower. None count where they are the model itself."""
        model, names = self._model, common().listed("wide")
        pattern = parts_pattern(names)
        linear = (name for name, tensor in model.tensors.items() if model.role(tensor) == Role.LINEAR)
        has_more = not all(map(pattern.search, linear))
        return names if has_more and not any(map(_DUAL_ENCODER.fullmatch, model.tensors)) else []

    def part_of(self, tensor: Tensor, runtimes: Sequence[str], scheme: Scheme | None = None) -> str | None:
        """The run of the tensor's name that one of the runtimes cannot load in the scheme, if there is one."""
        is_fp8 = scheme is not None and scheme.element == E4M3 and is_standard_float(scheme.scale)
        key = is_fp8, tuple(runtimes)
        if key not in self._patterns:
            architecture = self._model.architecture
            runs = [*self._towers, *architecture.listed("wide")]
            for runtime in runtimes:
                runs += architecture.listed("wide", runtime)
                runs += [] if is_fp8 else architecture.listed("wide_unless_fp8", runtime)
                runs += common().listed("wide", runtime) if self._model.kind == Kind.DIFFUSERS else []
            self._patterns[key] = parts_pattern(runs)
        match = self._patterns[key].search(module_of(tensor.name))
        return match[0] if match else None

    @cached_property
    def _precise(self) -> re.Pattern[str]:
        return parts_pattern([*common().listed("precise"), *self._model.architecture.listed("precise")])

    def needs_float32(self, tensor: Tensor) -> bool:
        """Whether the tensor's values lie too close together for 16 bits, as routing biases and decay rates do."""
        if tensor.format != FLOAT32:
            return False
        if self._precise.search(tensor.name):
            return True
        # A bare float32 vector in a layer of a 16-bit model was kept so on purpose, whatever it is called.
        is_bare_vector = len(tensor.shape) == 1 and not tensor.name.endswith((".weight", ".bias"))
        is_16_bit_model = bool(self._model.settings(*DTYPE_KEYS)) and self._model.format != FLOAT32
        return is_bare_vector and is_16_bit_model and is_in_layer(tensor.name)
