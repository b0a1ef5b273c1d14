"""Pickles look for these names here. Import them from `_spec.schemes`."""

from narrowcast._spec.schemes import Scheme, get_scheme

__all__ = ["Scheme", "get_scheme"]
