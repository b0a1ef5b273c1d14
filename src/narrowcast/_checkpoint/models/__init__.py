"""What is known of models: the role of each tensor, and a table of architectures."""
