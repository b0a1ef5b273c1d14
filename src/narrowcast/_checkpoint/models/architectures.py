"""Reading architectures.toml, whose opening comment explains each key."""

import functools
import re
import tomllib
from collections.abc import Callable, Iterable
from importlib.resources import files
from typing import Any, TypeAlias

EVERY_MODEL = "*"

RunFinder: TypeAlias = Callable[[str], str | None]


@functools.cache
def table() -> dict[str, dict[str, Any]]:
    return tomllib.loads(files(__package__).joinpath("architectures.toml").read_text(encoding="utf-8"))


class Architecture:
    """What the table says of one model. It has the entry "*", and one for each of its sub-models."""

    def __init__(self, model_types: Iterable[str], classes: Iterable[str]) -> None:
        model_types, classes = list(model_types), set(classes)
        by_class = [name for name, entry in table().items() if classes.intersection(entry.get("classes", ()))]
        outermost = [*model_types[:1], *by_class]
        # A runtime that has the text model of a multimodal one does not thereby have the whole.
        self._outermost = [table()[name] for name in outermost if name in table()]
        self._entries = [table()[name] for name in (EVERY_MODEL, *model_types, *by_class) if name in table()]
        self._patterns: dict[str, re.Pattern[str]] = {}

    @property
    def is_known(self) -> bool:
        return bool(self._outermost)

    def is_in(self, runtime: str) -> bool:
        return any(runtime in entry.get("runtimes", ()) for entry in self._outermost)

    def _values(self, key: str, runtime: str | None) -> list[Any]:
        sections = [entry.get(runtime, {}) if runtime else entry for entry in self._entries]
        return [section[key] for section in sections if key in section]

    def has(self, flag: str, runtime: str | None = None) -> bool:
        return any(self._values(flag, runtime))

    def listed(self, key: str, runtime: str | None = None) -> list[Any]:
        return [item for items in self._values(key, runtime) for item in items]

    def mapped(self, key: str, runtime: str | None = None) -> dict[str, Any]:
        return {name: value for pairs in self._values(key, runtime) for name, value in pairs.items()}

    def endings(self, key: str, runtime: str | None = None) -> tuple[str, ...]:
        """A list, in the form that `str.endswith` takes."""
        return tuple(self.listed(key, runtime))

    def matches(self, key: str, name: str) -> bool:
        """Whether one of a list of regular expressions matches the whole name."""
        if key not in self._patterns:
            self._patterns[key] = re.compile("|".join(self.listed(key)))
        return self._patterns[key].fullmatch(name) is not None


def run_finder(runs: Iterable[str]) -> RunFinder:
    """Finds any of the runs of whole segments in a dotted name. `*` stands for anything within one segment."""
    choices = [re.escape(run).replace(r"\*", "[^.]*") for run in runs]
    # With a dot to look for first, the search skips from segment to segment.
    pattern = re.compile(rf"\.({'|'.join(choices)})(?![^.])" if choices else "(?!)")
    return lambda name: match[1] if (match := pattern.search(f".{name}")) else None
