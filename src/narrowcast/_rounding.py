"""Pickles look for this name here. Import it from `_spec.rounding`."""

from narrowcast._spec.rounding import Stochastic

__all__ = ["Stochastic"]
