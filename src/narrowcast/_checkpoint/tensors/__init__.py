"""A stored tensor's values, plain or scaled, read and written a window at a time."""
