"""narrowcast compare."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

from narrowcast._cli.output import LAYER_NUMBER, error_text, group_by_glob, print_json, print_table, printable, say
from narrowcast._errors import BackendError

_MOST_SERIES = 20
_CAVEAT = "Weight error does not rank layers: it does not say how much each one matters to the model's output."


@click.command()
@click.argument("a")
@click.argument("b")
@click.option("--json", is_flag=True, help="Print JSON, with every tensor.")
@click.option("--plot", metavar="FILE.png", type=Path, help="Draw the error by layer.")
def compare(a: str, b: str, json: bool, plot: Path | None) -> None:
    """Decode two checkpoints and measure the error between them.

    A is the reference. Each is a .safetensors or .gguf file, a model or pipeline folder, or a Hugging Face model id.
    """
    from narrowcast._checkpoint import comparison

    if plot and not find_spec("matplotlib"):
        raise BackendError("--plot needs Matplotlib: pip install 'narrowcast[plot]'")
    if plot and (plot.suffix.lower() not in (".png", ".svg", ".pdf") or not plot.parent.is_dir()):
        raise ValueError(f"--plot must name a .png, .svg or .pdf file in a folder that exists, not {plot}")
    first, second = comparison.read_sides(a, b)
    result = comparison.measure(first, second)
    if json:
        print_json(result)
    else:
        _print_result(result)
    if plot:
        names = [name for name, error in result["tensors"].items() if error] or list(result["tensors"])
        title = f"{second.name} ({second.main_encoding(names)}) against {first.name} ({first.main_encoding(names)})"
        _draw(result, title, plot)


def _print_result(result: dict[str, Any]) -> None:
    errors = result["tensors"]
    differing = [name for name, error in errors.items() if error != 0 or name in result["nonfinite"]]
    rows = []
    for glob, names in group_by_glob(differing).items():
        values = [errors[name] for name in names if errors[name] is not None]
        rows.append((glob, len(names), *(error_text(pick(values, default=None)) for pick in (min, max))))
    if rows:
        print_table(("Tensors", "Count", "Least error", "Worst error"), rows)
        say()
    for key, label in (
        ("nonfinite", "NaN or infinite on one side"),
        ("only_in_a", "Only in A"),
        ("only_in_b", "Only in B"),
        ("different_shapes", "Different shapes"),
    ):
        if result[key]:
            say(f"{label}: {', '.join(group_by_glob(result[key]))}")
    say(f"{len(differing)} of {len(errors)} tensors differ. Relative error: {error_text(result['relative_error'])}")


def _draw(result: dict[str, Any], title: str, path: Path) -> None:
    """One series for each kind of tensor, over the first number in its name. Experts show as their worst."""
    from matplotlib import colormaps
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    errors = {name: error for name, error in result["tensors"].items() if error}
    figure = Figure(figsize=(11, 5), layout="constrained")
    axes = figure.subplots()
    series = sorted(group_by_glob(errors).items(), key=lambda item: (-len(item[1]), item[0]))
    colours = colormaps["tab10" if len(series) <= 10 else "tab20"]
    for index, (glob, names) in enumerate(series):
        by_layer: dict[int, float] = {}
        for name in names:
            layer = int(match[0]) if (match := LAYER_NUMBER.search(name)) else 0
            by_layer[layer] = max(by_layer.get(layer, 0), errors[name])
        # A leading underscore would hide the label.
        label = " " + _plain_text(glob) if index < _MOST_SERIES else None
        colour = colours(index) if label else "lightgray"
        axes.plot(*zip(*sorted(by_layer.items()), strict=True), marker="o", markersize=3, label=label, color=colour)
    axes.set(xlabel="Layer", ylabel="Relative error of the weights")
    # From zero, or differences of a percent between layers would look like spikes.
    axes.set_ylim(0, 1.1 * max(errors.values(), default=1))
    axes.set_title(f"{_plain_text(title)}\nRelative error {error_text(result['relative_error'])}", wrap=True)
    figure.supxlabel(_CAVEAT, fontsize="small")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(alpha=0.3)
    if series:
        figure.legend(loc="outside right upper", fontsize="small")
    figure.savefig(path, dpi=130)


def _plain_text(text: str) -> str:
    """In Matplotlib, a dollar sign would start a formula."""
    return printable(text).replace("$", r"\$")
