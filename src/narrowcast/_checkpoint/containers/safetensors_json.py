"""Reading a safetensors header's JSON one member at a time, within limits.

Parsed whole, 100 MB of JSON can take gigabytes and many seconds before anything in it can be checked.
"""

import json
import re
from collections import Counter
from typing import Any

from narrowcast._checkpoint.disk.user_input import shortened

LONGEST_NAME = 4096
MOST_TENSORS = 500_000
_MOST_OTHER_KEYS = 100_000
"""In a sound header, these are the keys of the metadata."""
MOST_TEXT_BYTES = 40_000_000
"""For all names together, and again for the metadata."""
MOST_BRACKETS = 3_000_000
"""A tensor has three. Those inside strings count too, because metadata often holds JSON that is parsed later."""

_LONGEST_FIELD_BYTES = 4096
_DEEPEST_OBJECT = 8

_SPACE = rb"[ \t\n\r]*+"
_STRING = rb'"(?:[^"\\]++|\\.)*+"'


def _object_pattern(depth: int) -> bytes:
    """Finds where an object ends. What lies inside it is checked when it is parsed."""
    inner = b"|" + _object_pattern(depth - 1) if depth > 1 else b""
    return rb'\{(?:[^"{}]++|' + _STRING + inner + rb")*+\}"


_OPENING = re.compile(_SPACE + rb"\{" + _SPACE)
_NAME = re.compile(b"(" + _STRING + b")" + _SPACE + b":" + _SPACE)
_VALUE = re.compile(_object_pattern(_DEEPEST_OBJECT) + b"|" + _STRING + rb"|[\w.+\[\]-]++")
_COMMA = re.compile(_SPACE + b"," + _SPACE)
_CLOSING = re.compile(_SPACE + rb"\}" + _SPACE)


class LimitError(ValueError):
    """The header may be sound, but is too large."""


def top_members(text: bytes) -> dict[str, slice]:
    """The header's own `members`. Counting bytes first refuses at once what would take seconds to parse."""
    tensors = text.count(b'"data_offsets"')
    if tensors > MOST_TENSORS:
        raise LimitError(f"more than {MOST_TENSORS:,} tensors")
    if text.count(b"[") + text.count(b"{") > MOST_BRACKETS:
        raise LimitError(f"more than {MOST_BRACKETS:,} lists and objects")
    return members(text, slice(0, len(text)), tensors)


def members(text: bytes, span: slice, tensors: int = 0) -> dict[str, slice]:
    """Where each value lies, for the JSON object that fills `span`. Raises ValueError if there is none."""
    if not (opening := _OPENING.match(text, span.start, span.stop)):
        raise ValueError("it is no JSON object")
    found: dict[str, slice] = {}
    position, name_bytes = opening.end(), 0
    has_more = text.startswith(b'"', position)
    while has_more:
        name, start = _name(text, position)
        value = _value(text, name, start)
        if name in found:
            raise ValueError(f"{shortened(name)} appears twice")
        found[name] = value
        name_bytes += start - position
        if len(found) > tensors + _MOST_OTHER_KEYS:
            raise LimitError(f"more than {_MOST_OTHER_KEYS:,} keys that are not tensors")
        if name_bytes > MOST_TEXT_BYTES:
            raise LimitError(f"more than {MOST_TEXT_BYTES // 10**6} MB of names")
        comma = _COMMA.match(text, value.stop, span.stop)
        position, has_more = (comma.end(), True) if comma else (value.stop, False)
    if not _CLOSING.fullmatch(text, position, span.stop):
        raise ValueError(f"it is not valid JSON at byte {position}")
    return found


def _name(text: bytes, position: int) -> tuple[str, int]:
    """A member's name, and where its value starts."""
    # One character takes up to 12 bytes, as a pair of escapes.
    end = position + 12 * LONGEST_NAME + _LONGEST_FIELD_BYTES
    match = _NAME.match(text, position, end)
    if not match and (end >= len(text) or not text.startswith(b'"', position) or _VALUE.match(text, position, end)):
        raise ValueError(f"it is not valid JSON at byte {position}")
    if not match or len(name := string(text, slice(*match.span(1)))) > LONGEST_NAME:
        beginning = text[position + 1 : position + 41].decode(errors="replace")
        raise LimitError(f"a name of more than {LONGEST_NAME:,} characters ({beginning}...)")
    return name, match.end()


def _value(text: bytes, name: str, start: int) -> slice:
    if match := _VALUE.match(text, start, start + MOST_TEXT_BYTES):
        return slice(start, match.end())
    if name == "__metadata__" and start + MOST_TEXT_BYTES < len(text):
        raise LimitError(f"more than {MOST_TEXT_BYTES // 10**6} MB of metadata")
    raise ValueError(f"the value of {shortened(name)} is malformed")


def string(text: bytes, span: slice) -> str:
    # Through a view, since a slice would be a copy of up to 40 MB.
    value: str = _DECODER.raw_decode(str(memoryview(text)[span], "utf-8"))[0]
    return value


def small_value(text: bytes, span: slice) -> Any:
    """A value that describes one tensor, or None if it is far too long for that."""
    return _DECODER.decode(text[span].decode()) if span.stop - span.start <= _LONGEST_FIELD_BYTES else None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        raise ValueError(f"{shortened(Counter(key for key, _ in pairs).most_common(1)[0][0])} appears twice")
    return fields


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats)
