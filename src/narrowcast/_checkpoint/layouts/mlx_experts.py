"""The names of experts in MLX, which stacks a layer's `experts.N.up_proj` into one `switch_mlp.up_proj`.

The table of architectures says which models it treats so. Any other model's names are left as they are.
"""

import re

from narrowcast._checkpoint.models.architectures import Architecture

_EXPERT = re.compile(r"(?P<parent>.*)\.experts\.(?P<index>\d+)\.(?P<projection>\w+)\.weight")
_STACK = re.compile(r"(?P<parent>.*)\.switch_mlp\.(?P<projection>\w+)\.weight")


def _separate_projections(architecture: Architecture) -> dict[str, str]:
    """For each projection of a stack, what it is called in a separate expert."""
    if not architecture.has("stacks_experts", "mlx"):
        return {}
    numbered = architecture.mapped("numbered_projections")
    return numbered if architecture.has("numbered_experts") else {name: name for name in numbered}


def place_in_stack(name: str, architecture: Architecture) -> tuple[str, int] | None:
    """For a separate expert's weight: the name of its stack, and its index there."""
    if match := _EXPERT.fullmatch(name):
        for stacked, separate in _separate_projections(architecture).items():
            if separate == match["projection"]:
                return f"{match['parent']}.switch_mlp.{stacked}.weight", int(match["index"])
    return None


def separate_names(stack: str, count: int, architecture: Architecture) -> list[str] | None:
    """The reverse, for all the experts of a stack."""
    match = _STACK.fullmatch(stack)
    projection = match and _separate_projections(architecture).get(match["projection"])
    if not (match and projection):
        return None
    return [f"{match['parent']}.experts.{index}.{projection}.weight" for index in range(count)]
