"""The named schemes, in the two kinds that are timed apart."""

import narrowcast as nc
from narrowcast._spec.schemes import FittedScheme

FITTED = [name for name, scheme in nc.SCHEMES.items() if isinstance(scheme, FittedScheme)]
"""Their scales are fitted by least squares, so quantizing is bound by arithmetic."""
PLAIN = [name for name in nc.SCHEMES if name not in FITTED]
