"""Leaving the graph of `torch.compile`, to make a call as in eager mode."""

from collections.abc import Callable
from typing import Any

import torch


def outside_the_graph(reason: str, direct: Callable[..., Any], *call: Any) -> Any:
    if torch.compiler.is_dynamo_compiling():
        # `disable` breaks the graph too, but gives `fullgraph=True` no reason to report. By keyword, the reason
        # would have to be a constant, and one that shows a shape or a scheme is not.
        torch._dynamo.graph_break(f"narrowcast: {reason}")
    return torch.compiler.disable(direct)(*call)


def with_eager_errors(traced: Callable[..., Any], target: Any, direct: Callable[..., Any], *call: Any) -> Any:
    """`traced(target, *call)`. If that finds a mistake under `torch.compile`, it is left to `direct` to raise it.

    To raise it here would make the compiler start again from within `direct`, and fail there with an error of its own.
    """
    try:
        return traced(target, *call)
    except (TypeError, ValueError) as error:
        if not torch.compiler.is_dynamo_compiling():
            raise
        reason = error.args[0]
    return outside_the_graph(reason, direct, *call)
