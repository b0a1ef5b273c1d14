"""Planning a conversion, running it, and reporting on it."""
