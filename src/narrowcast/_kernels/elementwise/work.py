"""What all elementwise work has in common."""

from abc import abstractmethod
from collections.abc import Sequence

from narrowcast._ir.values import Value
from narrowcast._kernels.buffers import Buffer
from narrowcast._kernels.steps import Step
from narrowcast._kernels.tiles import Tile
from narrowcast._kernels.work import Work


class ElementwiseWork(Work):
    """Work whose steps know nothing of each other."""

    @property
    @abstractmethod
    def walked(self) -> tuple[Buffer, ...]:
        """The buffers that have an entry for each element: the inputs, then the outputs, the widest last."""

    @abstractmethod
    def step_effects(self, step: Step) -> Sequence[Value]: ...

    @property
    def buffers(self) -> tuple[str, ...]:
        return tuple(buffer.name for buffer in self.walked)

    def effects(self, tile: Tile) -> Sequence[Value]:
        return tile.each(self.step_effects)
