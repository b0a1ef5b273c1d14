"""A row is one figure, as a dict: its `value`, and the `least` or `most` that its target allows."""


def is_missed(row):
    value, least, most = row["value"], row.get("least"), row.get("most")
    return value is not None and ((least is not None and value < least) or (most is not None and value > most))


def figure(row, key="value"):
    return format(row[key], ".0%" if row["suite"] in ("shares", "views", "fused") else ".3g")


def target(row):
    return f">= {figure(row, 'least')}" if row.get("least") else f"<= {figure(row, 'most')}" if row.get("most") else ""
