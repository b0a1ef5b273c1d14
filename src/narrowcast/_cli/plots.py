"""Plots of a figure for each tensor, by layer."""

from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from narrowcast._cli.output import LAYER_NUMBER, group_by_glob, printable
from narrowcast._errors import BackendError

_MOST_SERIES = 20


def check_plot(path: Path | None) -> None:
    """Refuse now what would fail after all the work."""
    if path and not find_spec("matplotlib"):
        raise BackendError("--plot needs Matplotlib: pip install 'narrowcast[plot]'")
    if path and (path.suffix.lower() not in (".png", ".svg", ".pdf") or not path.parent.is_dir()):
        raise ValueError(f"--plot must name a .png, .svg or .pdf file in a folder that exists, not {path}")


def plot_by_layer(values: Mapping[str, float], title: str, footnote: str) -> Any:
    """Axes with a series for each kind of tensor, over the first number in its name. Experts show as their worst."""
    from matplotlib import colormaps
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(11, 5), layout="constrained")
    axes = figure.subplots()
    series = sorted(group_by_glob(values).items(), key=lambda item: (-len(item[1]), item[0]))
    colours = colormaps["tab10" if len(series) <= 10 else "tab20"]
    for index, (glob, names) in enumerate(series):
        by_layer: dict[int, float] = {}
        for name in names:
            layer = int(match[0]) if (match := LAYER_NUMBER.search(name)) else 0
            by_layer[layer] = max(by_layer.get(layer, 0), values[name])
        # A leading underscore would hide the label.
        label = " " + _plain_text(glob) if index < _MOST_SERIES else None
        colour = colours(index) if label else "lightgray"
        axes.plot(*zip(*sorted(by_layer.items()), strict=True), marker="o", markersize=3, label=label, color=colour)
    axes.set_xlabel("Layer")
    axes.set_title("\n".join(map(_plain_text, title.rsplit("\n", 1))), wrap=True)
    figure.supxlabel(footnote, fontsize="small")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(alpha=0.3)
    if series:
        figure.legend(loc="outside right upper", fontsize="small")
    return axes


def save_plot(axes: Any, path: Path) -> None:
    axes.figure.savefig(path, dpi=130)


def _plain_text(text: str) -> str:
    """In Matplotlib, a dollar sign would start a formula."""
    return printable(text).replace("$", r"\$")
