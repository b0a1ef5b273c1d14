"""What any file needs, whatever it holds."""
