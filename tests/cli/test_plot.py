"""What `compare --plot` draws."""

import pytest

import narrowcast as nc
from narrowcast._cli import main
from tests.checkpoint.files import llama, write


@pytest.mark.parametrize("to", ["nvfp4", "bf16"])
def test_the_plot_starts_at_zero_and_says_what_it_shows(tmp_path, monkeypatch, to):
    figures = []
    figure_class = pytest.importorskip("matplotlib.figure").Figure
    monkeypatch.setattr(figure_class, "savefig", lambda figure, *_, **__: figures.append(figure))
    source, output = write(tmp_path / "llama", llama(2)), tmp_path / "out"
    nc.convert(source, output, to=to)
    with pytest.raises(SystemExit, match="0"):
        main(["compare", str(source), str(output), "--plot", str(tmp_path / "error.png")])
    (axes,) = figures[0].axes
    assert axes.get_ylim()[0] == 0
    assert f"out ({'bfloat16' if to == 'bf16' else to}) against llama (bfloat16)" in axes.get_title()
    assert "does not rank layers" in figures[0].get_supxlabel()
