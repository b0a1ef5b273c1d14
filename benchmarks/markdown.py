"""Tables and figures as Markdown."""

LOSS = 0.95
"""A speed under this share of a peer's is shown in bold. Closer than that is noise."""
MISSED = "†"
"""It follows a figure that misses its target."""


def table(headings, rows):
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def grid(heading, cells):
    """`cells` has a text for each pair of a line's title and a column's. A pair that is absent stays empty."""
    titles, columns = (list(dict.fromkeys(names)) for names in zip(*cells, strict=True))
    lines = [[title, *(cells.get((title, column), "") for column in columns)] for title in titles]
    return table([heading, *columns], lines)


def number(value):
    """Two significant digits, or every digit before the point."""
    if value >= 9.95:
        return f"{value:.0f}"
    return f"{value:.1f}" if value >= 0.995 else f"{value:#.2g}"


def duration(seconds):
    if seconds < 1e-4:
        return f"{number(seconds * 1e6)} µs"
    return f"{number(seconds * 1e3)} ms"
