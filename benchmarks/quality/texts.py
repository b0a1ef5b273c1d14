"""The texts that models are judged on, and the one that peers calibrate on. No two overlap."""

import sysconfig
from pathlib import Path

_CHARACTERS_OF_A_MODULE = 8000


def write_texts(prose, folder):
    """The middle third of the prose, the start of many of Python's own modules, and the last third of the prose."""
    text = prose.read_text(encoding="utf-8")
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("[m-z]*.py"))
    contents = {
        "prose": text[len(text) // 3 : 2 * len(text) // 3],
        "code": "\n".join(path.read_text(encoding="utf-8")[:_CHARACTERS_OF_A_MODULE] for path in modules),
        "calibration": text[2 * len(text) // 3 :],
    }
    for name, content in contents.items():
        (folder / f"{name}.txt").write_text(content, encoding="utf-8")
    return {name: folder / f"{name}.txt" for name in contents}
