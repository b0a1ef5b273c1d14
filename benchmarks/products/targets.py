"""The speeds that `nc.linear` aims for. A speed is a rival's time over ours."""

from typing import NamedTuple

from benchmarks.products.cases import BFLOAT16, FITTED, OURS, SMALL_LAYER, Case, rivals


def _gpu_targets(ours):
    if ours.layer == SMALL_LAYER:
        yield "wide", 1 / 1.5
        return
    if ours.x != BFLOAT16 or ours.scheme in FITTED:
        return
    if ours.rows <= 16:
        yield "Humming", 1.3 if ours.scheme == "nvfp4" else 1
    if ours.rows <= 16 and ours.bits == 4 and ours.layer != "4096x4096":
        yield "wide", 2.2
    if ours.rows in (32, 64):
        yield "Humming", 1 / 1.1
    if ours.rows == 4096:
        yield "wide", 1 / 1.2


def _cpu_targets(ours):
    if ours.rows > 1:
        yield "wide", 1 / 1.2
    elif ours.scheme in FITTED:
        yield from {"ggml": 1, "ggml repacked": 1}.items() if ours.bits == 4 else ()
    elif ours.bits == 4:
        yield from {"reading": 0.55, "torch int4": 1, "ggml": 1.5, "ggml repacked": 1.5}.items()
    elif ours.bits == 8:
        yield "reading", 0.8


class Comparison(NamedTuple):
    speed: float
    least: float | None

    @property
    def is_missed(self):
        return self.least is not None and self.speed < self.least


class Results:
    """The rows of one run, by case. A row that failed has no time."""

    def __init__(self, rows):
        self.seconds = {Case.of(row): row["seconds"] for row in rows if "seconds" in row}
        self.ours = [case for case in map(Case.of, rows) if case.contender == OURS]

    def comparisons(self, ours):
        """One for each rival that was timed."""
        if ours not in self.seconds:
            return {}
        targets = dict(_gpu_targets(ours) if ours.is_gpu else _cpu_targets(ours))
        return {
            name: Comparison(self.seconds[rival] / self.seconds[ours], targets.get(name))
            for name, rival in rivals(ours).items()
            if rival in self.seconds
        }


def model_misses(row, rows):
    """The targets that a row of the model's benchmark misses. They hold for NVFP4 in the file's own dtype."""
    if (row["weights"], row["dtype"]) != ("nvfp4", "bfloat16"):
        return
    wide = [other for other in rows if other["weights"] != "nvfp4" and other["threads"] == row["threads"]]
    if any(other["tokens a second"] >= row["tokens a second"] for other in wide):
        yield "speed"
    if row["tensor bytes"] > 1.1 * row["file bytes"]:
        yield "memory"
