"""Pickles look for these classes under this name. Import them from `_spec.schemes`."""

from narrowcast._spec.schemes import Scheme

__all__ = ["Scheme"]
