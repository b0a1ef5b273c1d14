"""From SRC to a model's files. `pipeline.open_model` is the way in."""
