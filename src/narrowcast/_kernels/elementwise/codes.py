"""Comparing and repacking codes, without decoding them."""

from collections.abc import Sequence
from dataclasses import dataclass

from narrowcast._codecs.conversion import codes_equal
from narrowcast._ir.types import U8
from narrowcast._ir.values import Value
from narrowcast._kernels.buffers import Buffer
from narrowcast._kernels.elementwise.work import ElementwiseWork
from narrowcast._kernels.steps import Step
from narrowcast._spec.formats import Format


@dataclass(frozen=True)
class Compare(ElementwiseWork):
    """One bool for each pair of codes: by their values in `format`, or with None by their bits."""

    left: Buffer
    right: Buffer
    format: Format | None

    @property
    def walked(self) -> tuple[Buffer, ...]:
        return self.left, self.right, Buffer("result", 8)

    def step_effects(self, step: Step) -> Sequence[Value]:
        left, right = step.load(self.left), step.load(self.right)
        equal = codes_equal(left, right, self.format) if self.format else left.equals(right)
        return [step.store(self.walked[-1], equal.convert(U8))]


@dataclass(frozen=True)
class Repack(ElementwiseWork):
    source: Buffer
    result: Buffer

    @property
    def walked(self) -> tuple[Buffer, ...]:
        return self.source, self.result

    def step_effects(self, step: Step) -> Sequence[Value]:
        return [step.store(self.result, step.load(self.source))]
