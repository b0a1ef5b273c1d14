"""Printing. Names from a user's files reach the terminal as text, never as markup or control codes."""

import json
import re
import sys
from collections.abc import Iterable, Sequence
from typing import Any

LAYER_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")


def printable(text: str) -> str:
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def say(text: str = "") -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(printable(text).encode(encoding, "backslashreplace").decode(encoding))


def complain(text: str, kind: str = "error") -> None:
    sys.stdout.flush()
    print(f"{kind}: {printable(text)}", file=sys.stderr)


def print_json(value: Any) -> None:
    json.dump(value, sys.stdout, indent=2, allow_nan=False)
    print()


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]], *, text_columns: int = 1) -> None:
    """Aligned columns, never wrapped or cut, so that names can be copied. Those after `text_columns` hold numbers."""
    cells = [[printable(str(cell)) for cell in row] for row in (headings, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in (cells[0], ["-" * width for width in widths], *cells[1:]):
        padded = (
            cell.ljust(width) if index < text_columns else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        say("  ".join(padded).rstrip())


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def size_text(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.95:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:.2f} TB"


def error_text(error: float | None) -> str:
    if error is None:
        return "-"
    return f"{error:.1e}" if 0 < error < 0.0001 else f"{error:.4f}"


def group_by_glob(names: Iterable[str]) -> dict[str, list[str]]:
    """Names grouped under a glob that stands for their layer and expert numbers. A lone name stands for itself."""
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(LAYER_NUMBER.sub("*", name), []).append(name)
    return {glob if len(members) > 1 else members[0]: members for glob, members in groups.items()}
