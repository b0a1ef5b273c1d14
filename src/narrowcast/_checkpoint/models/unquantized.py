"""The tensors of a model that must not be narrowed, by the architecture table."""

from collections.abc import Sequence
from functools import cached_property

from narrowcast._checkpoint.models.architectures import RunFinder, run_finder
from narrowcast._checkpoint.models.model import DTYPE_KEYS, Model, ModelKind, Role, is_in_layer, module_of
from narrowcast._checkpoint.tensors.tensor import Tensor
from narrowcast._spec.formats import E4M3, FLOAT32, is_standard_float
from narrowcast._spec.schemes import Scheme


class UnquantizedLayers:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._finders: dict[tuple[bool, tuple[str, ...]], RunFinder] = {}

    def matching_run(self, tensor: Tensor, runtimes: Sequence[str], scheme: Scheme | None = None) -> str | None:
        """The run of the tensor's name, such as `vision_tower`, that one of the runtimes cannot load in the scheme."""
        is_fp8 = scheme is not None and scheme.element == E4M3 and is_standard_float(scheme.scale)
        key = is_fp8, tuple(runtimes)
        if key not in self._finders:
            self._finders[key] = run_finder(self._runs(runtimes, is_fp8))
        return self._finders[key](module_of(tensor.name))

    def _runs(self, runtimes: Sequence[str], is_fp8: bool) -> list[str]:
        architecture = self._model.architecture
        runs = [*self._towers, *architecture.listed("unquantized")]
        for runtime in runtimes:
            runs += architecture.listed("unquantized", runtime)
            if not is_fp8:
                runs += architecture.listed("unquantized_unless_fp8", runtime)
            if self._model.kind == ModelKind.DIFFUSERS:
                runs += architecture.listed("embedders", runtime)
        return runs

    @cached_property
    def _towers(self) -> list[str]:
        """The runs that serve a language model, such as a vision tower. Empty if the towers are the model itself."""
        model = self._model
        runs = model.architecture.listed("towers")
        linear = (name for name, tensor in model.tensors.items() if model.role(tensor) == Role.LINEAR)
        has_only_towers = all(map(run_finder(runs), linear))
        is_dual_encoder = any(model.architecture.matches("dual_encoder_tensors", name) for name in model.tensors)
        return [] if has_only_towers or is_dual_encoder else runs

    @cached_property
    def _precise_run(self) -> RunFinder:
        return run_finder(self._model.architecture.listed("precise"))

    def needs_float32(self, tensor: Tensor) -> bool:
        """Whether the tensor's values lie too close together for 16 bits, as routing biases and decay rates do."""
        if tensor.format != FLOAT32:
            return False
        if self._precise_run(tensor.name):
            return True
        # A bare float32 vector in a layer of a 16-bit model was kept so on purpose, whatever it is called.
        is_bare_vector = len(tensor.shape) == 1 and not tensor.name.endswith((".weight", ".bias"))
        is_16_bit_model = bool(self._model.settings(*DTYPE_KEYS)) and self._model.format != FLOAT32
        return is_bare_vector and is_16_bit_model and is_in_layer(tensor.name)
