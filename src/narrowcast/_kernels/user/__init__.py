"""Users' own functions, from `nc.kernel`."""
