"""Options that several commands share."""

from collections.abc import Callable
from typing import Any

import click


def source_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Choose one model among those that SRC holds."""
    options = (
        click.option("--revision", metavar="REV", help="A branch, tag or commit of a model on the Hub."),
        click.option("--subfolder", metavar="DIR", help="Read the model in this folder of SRC."),
        click.option("--variant", metavar="NAME", help="Read this variant of the weights, such as fp16 or Q4_K_M."),
    )
    for option in reversed(options):
        command = option(command)
    return command
