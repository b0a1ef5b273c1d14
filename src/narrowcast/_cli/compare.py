"""narrowcast compare."""

from pathlib import Path
from typing import Any

import click

from narrowcast._cli.output import error_text, group_by_glob, print_json, print_table, say
from narrowcast._cli.plots import check_plot, plot_by_layer, save_plot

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

    check_plot(plot)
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
    errors = {name: error for name, error in result["tensors"].items() if error}
    axes = plot_by_layer(errors, f"{title}\nRelative error {error_text(result['relative_error'])}", _CAVEAT)
    axes.set_ylabel("Relative error of the weights")
    # From zero, or differences of a percent between layers would look like spikes.
    axes.set_ylim(0, 1.1 * max(errors.values(), default=1))
    save_plot(axes, path)
