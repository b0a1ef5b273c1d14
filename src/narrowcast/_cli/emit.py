"""narrowcast emit."""

import click


@click.command()
@click.argument("language", metavar="cuda|hip|cpp|wgsl")
@click.option("--format", metavar="NAME", multiple=True, help="A format to include. Repeatable. Default: all.")
@click.option(
    "-o",
    "--output",
    metavar="FILE",
    type=click.Path(allow_dash=True),
    default="-",
    help="Write here, not to standard output.",
)
def emit(language: str, format: tuple[str, ...], output: str) -> None:
    """Write the codecs as source code, for your own kernels."""
    from narrowcast import _export

    text = _export.emit(language, list(format) or None)
    with click.open_file(output, "wb") as file:
        file.write(text.encode())
