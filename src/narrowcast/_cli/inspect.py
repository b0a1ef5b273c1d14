"""narrowcast inspect."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import click

from narrowcast._cli.options import source_options
from narrowcast._cli.output import complain, counted, group_by_glob, print_json, print_table, say, size_text


@click.command()
@click.argument("src")
@source_options
@click.option("--json", is_flag=True, help="Print JSON, with every tensor.")
def inspect(src: str, revision: str | None, subfolder: str | None, variant: str | None, json: bool) -> None:
    """Show a checkpoint's layout, formats, sizes and faults.

    SRC is a .safetensors or .gguf file, a model or pipeline folder, or a Hugging Face model id.
    """
    from narrowcast._checkpoint import inspection

    summary = inspection.inspect(src, revision=revision, subfolder=subfolder, variant=variant)
    if json:
        print_json(summary)
    elif summary["shards"]:
        _print_summary(summary)
    for fault in summary["faults"]:
        complain(fault)
    if summary["faults"]:
        raise SystemExit(1)


def _print_summary(summary: dict[str, Any]) -> None:
    kinds = defaultdict(list)
    for name, tensor in summary["tensors"].items():
        kinds[tensor["role"], tensor["format"], str(tensor["shape"])].append(name)
    rows = [
        (glob, *kind, len(members), size_text(sum(summary["tensors"][name]["bytes"] for name in members)))
        for kind, names in kinds.items()
        for glob, members in group_by_glob(names).items()
    ]
    print_table(("Tensors", "Role", "Format", "Shape", "Count", "Size"), sorted(rows), text_columns=4)
    say()
    print_table(("Format", "Tensors", "Values", "Size", "Bits per value"), _format_rows(summary["formats"]))
    say()
    no_layout = "unknown" if summary["faults"] else "plain, with no scales"
    say(f"Layout: {summary['layout'] or no_layout}")
    files = counted(len(summary["shards"]), "file")
    say(f"Size: {summary['values']:,} values, {size_text(summary['bytes'])} in {files}")
    if not summary["faults"]:
        say("Faults: none in the headers, the index or the config")


def _format_rows(formats: dict[str, dict[str, int]]) -> Iterator[tuple[object, ...]]:
    for name, sums in formats.items():
        bits_per_value = 8 * sums["bytes"] / (sums["values"] or 1)
        yield name, sums["tensors"], f"{sums['values']:,}", size_text(sums["bytes"]), f"{bits_per_value:.2f}"
