"""A file of results that grows step by step. These benchmarks take hours on a CPU, and a rerun skips what is done."""

import json

from benchmarks.provenance import provenance


class Results:
    def __init__(self, path, commit=None):
        self._path, self._commit = path, commit
        document = json.loads(path.read_text()) if path.exists() else {}
        self.rows, self._runs = document.get("rows", {}), document.get("runs", [])
        self._run = None

    def has(self, row, field):
        return field in self.rows.get(row, {})

    def record(self, row, **fields):
        if self._run is None:
            self._run = provenance(self._commit, ("numpy", "llvmlite", "torch", "transformers"))
            self._runs.append(self._run)
        self.rows.setdefault(row, {}).update(fields)
        self._path.write_text(json.dumps({"runs": self._runs, "rows": self.rows}, indent=1) + "\n")
        print(row, fields, flush=True)
