"""Pickles look for these names here. Import them from `_spec.formats`."""

from narrowcast._spec.formats import ExponentFormat, FloatFormat, Format, IntFormat, TableFormat, get_format

__all__ = ["ExponentFormat", "FloatFormat", "Format", "IntFormat", "TableFormat", "get_format"]
