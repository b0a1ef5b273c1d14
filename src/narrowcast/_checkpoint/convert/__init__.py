"""Planning a conversion, and running it. `conversion.convert` is the way in."""
