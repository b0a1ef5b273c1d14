"""Showing the progress of the stages that run a model: as a bar on a terminal, and elsewhere as a few lines."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

from narrowcast._progress import LOGGER

_LINES_FOR_A_STAGE = 4


@contextmanager
def shown_stages() -> Iterator[None]:
    handler, settings = _Bar() if sys.stderr.isatty() else _Lines(), (LOGGER.level, LOGGER.propagate)
    LOGGER.addHandler(handler)
    LOGGER.setLevel(logging.INFO)
    LOGGER.propagate = False
    try:
        yield
    finally:
        LOGGER.removeHandler(handler)
        LOGGER.setLevel(settings[0])
        LOGGER.propagate = settings[1]
        handler.close()


def _stage_of(record: logging.LogRecord) -> tuple[str, int, int]:
    return cast(tuple[str, int, int], record.args)


class _Lines(logging.Handler):
    _last: tuple[str, int] | None = None

    def emit(self, record: logging.LogRecord) -> None:
        name, done, steps = _stage_of(record)
        if steps and (reached := (name, done * _LINES_FOR_A_STAGE // steps)) != self._last:
            self._last = reached
            print(record.getMessage(), file=sys.stderr, flush=True)


class _Bar(logging.Handler):
    _bar: Any = None

    def emit(self, record: logging.LogRecord) -> None:
        from rich import progress
        from rich.console import Console

        name, done, steps = _stage_of(record)
        if self._bar is None:
            self._bar = progress.Progress(console=Console(stderr=True), transient=True, speed_estimate_period=3600)
            self._bar.add_task(name, total=steps)
            self._bar.start()
        self._bar.update(self._bar.task_ids[0], completed=done)
        if done >= steps:
            self._stop()

    def _stop(self) -> None:
        if self._bar is not None:
            self._bar.stop()
            self._bar = None

    def close(self) -> None:
        self._stop()
        super().close()
