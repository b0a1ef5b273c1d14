"""Walking and rewriting a graph."""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence

from narrowcast._ir.values import Value, node


def in_order(
    roots: Iterable[Value],
    known: Container[Value] = (),
    operands_of: Callable[[Value], Sequence[Value]] = lambda value: value.operands,
) -> list[Value]:
    """Every node that the roots need, each after its operands, without passing through `known` ones."""
    ordered: list[Value] = []
    seen: set[Value] = set()
    # Not recursive: an unrolled kernel is deeper than Python's stack.
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        value, is_ready = stack.pop()
        if is_ready:
            ordered.append(value)
        elif value not in seen and value not in known:
            seen.add(value)
            stack.append((value, True))
            stack.extend((operand, False) for operand in reversed(operands_of(value)))
    return ordered


def rewrite(
    roots: Sequence[Value], rule: Callable[[Value], Value | None], settled: Mapping[Value, Value] | None = None
) -> tuple[Value, ...]:
    """The graph with each node replaced by what `rule` makes of it, once its operands have been.

    `settled` gives the replacements of some nodes. The rule meets neither them nor what is behind them.
    """
    replaced = dict(settled or {})
    for value in in_order(roots, replaced):
        operands = tuple(replaced[operand] for operand in value.operands)
        rebuilt = value
        if operands != value.operands:
            rebuilt = node(value.operation, value.type, value.lanes, operands, value.attribute)
        replacement = rule(rebuilt)
        replaced[value] = rebuilt if replacement is None else replacement
    return tuple(replaced[root] for root in roots)


def listing(roots: Sequence[Value]) -> str:
    """The graph as text, one node to a line."""
    names: dict[Value, str] = {}
    lines: list[str] = []
    for value in in_order(roots):
        if value.uniform is not None:
            names[value] = hex(value.uniform)
            continue
        names[value] = f"%{len(lines)}"
        parts = [names[operand] for operand in value.operands]
        if value.attribute is not None:
            parts.append(str(getattr(value.attribute, "name", value.attribute)))
        result = f"{names[value]}: {value.type} x {value.lanes} = " if value.lanes else f"{names[value]} = "
        lines.append(f"{result}{value.operation}({', '.join(parts)})")
    return "\n".join(lines) + "\n"
