"""Pickles look for these names here. Import them from `_spec.schemes`."""

from narrowcast._spec.schemes import FittedScheme, Scheme, get_scheme

__all__ = ["FittedScheme", "Scheme", "get_scheme"]
