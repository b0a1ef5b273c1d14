"""What there is to convert to, as plain records: formats, schemes and their parts, and rounding modes."""
