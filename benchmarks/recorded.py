"""The raw results in benchmarks/results."""

import json
from functools import cache
from pathlib import Path

FOLDER = Path(__file__).parent / "results"
_OTHER_RUNS = ("checkpoints", "headers", "h200")


def read(name):
    return json.loads((FOLDER / f"{name}.json").read_text(encoding="utf-8"))


def write(path, run, rows):
    """JSON with a row on each line, so that a diff of two runs can be read."""
    lines = ",\n".join(map(json.dumps, rows))
    path.write_text(f'{{"run": {json.dumps(run, indent=1)},\n"rows": [\n{lines}\n]}}\n')


@cache
def _files():
    """What `python -m benchmarks --json` wrote on the main machine. Its run may be split over several files."""
    return [read(path.stem) for path in sorted(FOLDER.glob("*.json")) if path.stem not in _OTHER_RUNS]


@cache
def _rows():
    rows = {}
    for file in _files():
        for row in file["rows"]:
            key = (row["suite"], row["machine"], row["name"])
            if key in rows:
                raise ValueError(f"{key} is recorded twice: delete the older file from {FOLDER}")
            rows[key] = row
    return rows


def rows(suite):
    return [row for row in _rows().values() if row["suite"] == suite]


def find(suite, machine, name):
    """The row, or None if that job was not timed on that machine."""
    return _rows().get((suite, machine, name))


def machines():
    """Each machine's label in the rows, and its title in a table. The GPU comes first, then the fewest threads."""
    labels = {row["machine"] for row in _rows().values()}
    threads = {label: int(label.rpartition(" x")[2]) for label in labels if " x" in label}
    titles = {label: label for label in sorted(labels - threads.keys())}
    for label in sorted(threads, key=threads.get):
        titles[label] = "CPU, one thread" if threads[label] == 1 else f"CPU, {threads[label]} threads"
    return titles


def provenance(key):
    """What the files say under this key. The page describes one run, so they must agree."""
    first, *others = [file["run"][key] for file in _files() if file["run"][key] is not None]
    if any(other != first for other in others):
        raise ValueError(f"the files in {FOLDER} differ in their {key}: keep the files of one run only")
    return first


def fastest_peer(row):
    """Its name and its seconds."""
    name = min(row["peers"], key=row["peers"].get)
    return name, row["peers"][name]
