"""Products of rows of `x` with a packed weight.

Each back end has a *quick* way, which holds for the usual range of values. A sum that it cannot vouch for, or that is
not finite, is worked out again in the *careful* way of `results.py`, which holds for all.
"""
