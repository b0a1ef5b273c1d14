"""The plan of a call that is one elementwise kernel."""

from collections.abc import Mapping
from typing import Any

from narrowcast._api.inputs import ArrayType, copying_first, views_and_copies
from narrowcast._api.plans import Plan, backend_for, inputs_as_given, prepare, skip
from narrowcast._api.results import Result
from narrowcast._arrays.library import Array, Shape
from narrowcast._backends.base import Run
from narrowcast._kernels.elementwise.work import ElementwiseWork
from narrowcast._kernels.work import Launch


class ElementPlan(Plan[Array]):
    def __init__(
        self,
        work: ElementwiseWork,
        inputs: Mapping[str, ArrayType],
        shape: Shape,
        result: Result,
        backend: str | None,
        in_place: bool = False,
    ) -> None:
        """`shape` counts values. With `in_place`, `out` may be the input itself."""
        self.work, self.shape, self.result, self._in_place = work, tuple(shape), result, in_place
        self.launch: Launch | None = None
        self.run: Run = skip
        if (chosen := backend_for(result.library, backend)) and 0 not in shape:
            views, copied = views_and_copies(inputs)
            self.launch = chosen.schedule.elementwise(work, self.shape, views)
            self.run = copying_first(copied, result.library, prepare(chosen, result.library, self.launch))

    def execute(self, operands: dict[str, Any], given: Any, out: Array) -> Array:
        result = self.result
        if out is None:
            out = result.allocate()
        else:
            result.check(out, inputs_as_given(operands, given), self._in_place)
        operands["result"] = out
        self.run(operands)
        return result.deliver(out)
