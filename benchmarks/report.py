"""Rewrite the figures of the manual and the README, and the chart, from benchmarks/results.

python -m benchmarks.report
"""

import hashlib
import json
import re
from pathlib import Path

from benchmarks import fitted_tables, recorded, tables
from benchmarks.products import tables as product_tables
from benchmarks.quality import tables as quality_tables

ROOT = Path(__file__).parent.parent
PAGES = (*(ROOT / "docs" / f"{name}.md" for name in ("performance", "quality", "block-scaling")), ROOT / "README.md")
CHART = ROOT / "docs" / "performance.png"
_SECTION = re.compile(r"<!-- figures: (\w+) -->\n.*?<!-- end -->", re.DOTALL)
_MODULES = {"linear": product_tables, "fitted": fitted_tables, "quality": quality_tables}
"""By the first word of a section's name."""


def rewritten(page):
    """The page with each section between `<!-- figures: NAME -->` and `<!-- end -->` made anew by its function."""

    def section(match):
        name = match[1]
        module = _MODULES.get(name.partition("_")[0], tables)
        return f"<!-- figures: {name} -->\n{getattr(module, name)()}\n<!-- end -->"

    return _SECTION.sub(section, page)


def _bars():
    """For each machine and job, the GB/s of narrowcast and of the fastest peer."""
    bars = {}
    for machine, title in recorded.machines().items():
        bars[title] = {}
        for name in tables.large_job_names():
            row = recorded.find("peers", machine, name)
            if row and row["peers"]:
                _, peer_seconds = recorded.fastest_peer(row)
                gigabytes = row["bytes"] / 1e9
                bars[title][name] = (gigabytes / row["seconds"], gigabytes / peer_seconds)
    return bars


def chart_digest():
    """Stored in the picture. Pixels differ between versions of matplotlib, so a test compares this instead."""
    return hashlib.sha256(json.dumps(_bars()).encode()).hexdigest()


def draw_chart():
    from matplotlib.figure import Figure

    bars, names = _bars(), tables.large_job_names()
    picture = Figure(figsize=(3 + 2.7 * len(bars), 5.5), layout="constrained")
    panels = picture.subplots(1, len(bars), sharey=True, squeeze=False)[0]
    for panel, (title, rates) in zip(panels, bars.items(), strict=True):
        places = [names.index(name) for name in rates]
        ours, theirs = zip(*rates.values(), strict=True)
        panel.barh([place - 0.2 for place in places], ours, 0.4, label="narrowcast")
        panel.barh([place + 0.2 for place in places], theirs, 0.4, label="fastest peer", color="0.65")
        panel.set(title=title, xlabel="GB/s, read plus written", ylim=(len(names) - 0.4, -0.6))
        panel.set_yticks(range(len(names)), [name.removesuffix(", large") for name in names])
    picture.legend(*panels[0].get_legend_handles_labels(), loc="outside upper right", ncols=2)
    picture.savefig(CHART, dpi=90, metadata={"Description": chart_digest()})


def main():
    for page in PAGES:
        page.write_text(rewritten(page.read_text(encoding="utf-8")), encoding="utf-8", newline="\n")
    draw_chart()


if __name__ == "__main__":
    main()
