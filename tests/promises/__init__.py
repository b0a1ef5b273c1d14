"""What users of each release rely on must keep working. These tests use public names only.

`releases/` has a folder for each release, written by that release's own code: `python -m proofs release COMMIT`.
Never edit one. If a test here fails, the change breaks someone's program or file.
"""

import json
from pathlib import Path

import pytest

RELEASES = Path(__file__).with_name("releases")

each_release = pytest.mark.parametrize("release", sorted(RELEASES.glob("[0-9]*")), ids=lambda folder: folder.name)


def recorded(release, section):
    return json.loads((release / "interface.json").read_text())[section]


def lost(old, new, path=""):
    """What `old` has that `new` lacks or has changed, as lines of text. Dicts and lists may gain entries."""
    if isinstance(old, dict) and isinstance(new, dict):
        lines = [f"{path}/{key} is gone" for key in old if key not in new]
        for key in old.keys() & new.keys():
            lines += lost(old[key], new[key], f"{path}/{key}")
        return sorted(lines)
    if isinstance(old, list) and isinstance(new, list):
        return [f"{path} no longer has {entry!r}" for entry in old if entry not in new]
    # A verdict is true, false or null, so one that was not known may become known.
    if path.endswith("/loads") and (old, new) == ("NoneType", "bool"):
        return []
    return [] if old == new else [f"{path} was {old!r}, and is {new!r}"]
