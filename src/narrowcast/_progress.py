"""Progress of the stages that run a model. It goes to a logger, which the command shows and a program may."""

import logging

LOGGER = logging.getLogger("narrowcast.progress")


class Stage:
    """Each record has the stage's name, the steps done and the steps in all as its `args`."""

    def __init__(self, name: str, steps: int) -> None:
        self._name, self._steps, self._done = name, steps, 0
        self.advance(0)

    def advance(self, steps: int = 1) -> None:
        self._done += steps
        LOGGER.info("%s: %d of %d", self._name, self._done, self._steps)
