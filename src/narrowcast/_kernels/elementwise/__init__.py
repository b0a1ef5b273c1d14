"""Work in which each element is converted alone."""
