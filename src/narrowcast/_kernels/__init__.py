"""What one work item does, on any machine. Nothing here knows the target."""
