"""Pickles look for these classes under this name. Import them from `_spec.rounding`."""

from narrowcast._spec.rounding import Stochastic

__all__ = ["Stochastic"]
