"""Reading a checkpoint's JSON documents, within limits that no real one reaches."""

import json
import stat
from pathlib import Path
from typing import Any

from narrowcast._errors import CheckpointError

LARGEST_CONFIG = 32_000_000
LARGEST_INDEX = 128_000_000
DEEPEST_NESTING = 64
# Size alone does not bound memory: each three bytes of `[[],[],...]` become a Python list.
MOST_ITEMS = 4_000_000


def read_object(path: Path, largest: int = LARGEST_CONFIG) -> dict[str, Any]:
    if not path.exists():
        raise CheckpointError(f"{path} is missing, or is a link to a file that is missing")
    status = path.stat()
    # Opening a FIFO would wait for ever, and a device may have no end.
    if not stat.S_ISREG(status.st_mode):
        raise CheckpointError(f"{path} must be a JSON file, and is a folder, a pipe or a device")
    if status.st_size > largest:
        raise CheckpointError(f"{path} has {status.st_size} bytes, and the limit for it is {largest // 10**6} MB")
    return parse_object(path.read_bytes(), str(path))


def parse_object(text: str | bytes, place: str) -> dict[str, Any]:
    """`place` names the document in errors. NaN and Infinity are taken, since transformers writes them."""
    check_item_count(text, place)
    try:
        value = json.loads(text)
    except RecursionError:
        raise nesting_fault(place) from None
    except ValueError as error:
        raise CheckpointError(f"{place} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise CheckpointError(f"{place} must hold a JSON object")
    if _is_too_deep(value):
        raise nesting_fault(place)
    return value


def check_item_count(text: str | bytes, place: str) -> None:
    """Every item follows a comma or an opening bracket, so counting those bounds the items with no parsing."""
    count = sum(map(text.count, ",[{")) if isinstance(text, str) else sum(map(text.count, b",[{"))
    if count > MOST_ITEMS:
        raise CheckpointError(f"{place} has more than {MOST_ITEMS:,} JSON items, which is the limit")


def nesting_fault(place: str) -> CheckpointError:
    return CheckpointError(f"{place} is nested more than {DEEPEST_NESTING} levels deep, which is the limit")


def _is_too_deep(document: dict[str, Any]) -> bool:
    level: list[Any] = [document]
    for _ in range(DEEPEST_NESTING):
        children = (parent.values() if isinstance(parent, dict) else parent for parent in level)
        level = [child for siblings in children for child in siblings if isinstance(child, dict | list)]
    return bool(level)
