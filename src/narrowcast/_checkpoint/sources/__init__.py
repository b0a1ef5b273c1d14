"""From SRC to a model's files. `opening.open_model` is the way in."""
