"""Run a piece of IR as a kernel, on one of the back ends under test."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from narrowcast._arrays.adoption import adopt
from narrowcast._backends.selection import select_backend
from narrowcast._ir.control import after
from narrowcast._kernels.buffers import Buffer
from narrowcast._kernels.elementwise.work import ElementwiseWork
from tests.api.harness import only

on_every_printer = only("cpu", "cpu-haswell", "webgpu", "cuda", "model-sm_90")


def waiting(step, *earlier):
    """The step, but with accesses that wait for the earlier ones."""
    return replace(step, count=after(step.count, *earlier)) if earlier else step


@dataclass(frozen=True)
class _Custom(ElementwiseWork):
    function: Callable
    layout: tuple

    @property
    def walked(self):
        return self.layout

    def step_effects(self, step):
        return self.function(step, *self.layout)

    def effects(self, tile):
        """A GPU thread takes several steps. The verifier cannot see that they are apart, so each waits for the last."""
        earlier = []

        def in_turn(step):
            earlier[:] = self.step_effects(waiting(step, *earlier))
            return list(earlier)

        return tile.each(in_turn)


def run(backend, function, **arrays):
    """The arrays, all of one shape, after the effects that `function(step, *buffers)` gives for each step."""
    layout = tuple(Buffer(name, 8 * array.itemsize) for name, array in arrays.items())
    operands = {name: backend.put(array) for name, array in arrays.items()}
    library, first = adopt(next(iter(operands.values())))
    chosen = select_backend(backend.options.get("backend"), library.device)
    launch = chosen.schedule.elementwise(_Custom(function, layout), tuple(first.shape))
    # In another order than the kernel's, since they are bound by name.
    chosen.prepare(launch, library)(dict(reversed(operands.items())))
    return {name: backend.get(array) for name, array in operands.items()}
