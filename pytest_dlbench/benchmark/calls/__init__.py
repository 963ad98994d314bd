"""What the subjects that call a function or a model have in common."""
