"""How each tool names and describes the parts of a scaled tensor. `checkpoint.read_checkpoint` is the way in."""
