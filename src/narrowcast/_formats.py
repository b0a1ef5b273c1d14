"""Pickles look for these classes under this name. Import them from `_spec.formats`."""

from narrowcast._spec.formats import ExponentFormat, FloatFormat, Format, IntFormat

__all__ = ["ExponentFormat", "FloatFormat", "Format", "IntFormat"]
