"""narrowcast evaluate."""

from pathlib import Path
from typing import Any

import click

from narrowcast._cli.output import complain, print_json, print_table, say
from narrowcast._cli.plots import check_plot, plot_by_layer, save_plot
from narrowcast._cli.stages import shown_stages

_COSTLIEST = 5
_CAVEAT = "Each point is the KL if only that weight were changed, estimated to second order. Embeddings are left out."


@click.command()
@click.argument("a")
@click.argument("b")
@click.option("--text", metavar="FILE", help="Use the start of this UTF-8 text. Default: A writes its own.")
@click.option("--tokens", metavar="N", type=int, help="How many tokens to compare. Default: 8192.")
@click.option("--json", is_flag=True, help="Print JSON.")
@click.option("--plot", metavar="FILE.png", type=Path, help="Draw what each layer costs in KL.")
def evaluate(a: str, b: str, text: str | None, tokens: int | None, json: bool, plot: Path | None) -> None:
    """Run two causal language models, and measure how far B's predictions lie from A's.

    Each is a model folder, a .gguf or .safetensors file, or a Hugging Face model id. It needs the extra calibrate.
    """
    from narrowcast._quality.evaluation import evaluate_with

    check_plot(plot)
    with shown_stages():
        result = evaluate_with(a, b, text, tokens, layer_costs=plot is not None)
    if json:
        print_json(result)
    else:
        _print_result(result)
    for warning in result["warnings"]:
        complain(warning, "warning")
    if plot:
        _draw(result, f"{Path(b).name or b} against {Path(a).name or a}", plot)


def _print_result(result: dict[str, Any]) -> None:
    if layers := result.get("layers"):
        costliest = sorted(layers, key=layers.get, reverse=True)[:_COSTLIEST]
        print_table(("Costliest weights", "Estimated KL"), [(name, f"{layers[name]:.3g}") for name in costliest])
        say()
    say(f"KL divergence:   {result['kl']:.4g} +- {result['kl_error']:.2g} nats a token, over {result['tokens']} tokens")
    say(f"Top-1 agreement: {result['top1_agreement']:.1%}")
    say(f"Perplexity:      {result['perplexity_a']:.5g} for A, {result['perplexity_b']:.5g} for B")


def _draw(result: dict[str, Any], title: str, path: Path) -> None:
    costs = {name: cost for name, cost in result["layers"].items() if cost > 0}
    axes = plot_by_layer(costs, f"{title}\nKL {result['kl']:.4g} in all", _CAVEAT)
    axes.set_ylabel("KL, in nats a token")
    if costs:
        # Layers differ by factors of hundreds.
        axes.set_yscale("log")
    save_plot(axes, path)
