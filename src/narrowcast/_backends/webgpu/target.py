"""What WGSL can be trusted with."""

from narrowcast._lowering.target import Target

WGSL = Target("wgsl", floats=False, long_integers=False, words=True)
"""WGSL fixes no rounding mode, and may flush subnormals even in a bit cast. So floats travel as their bits."""
