"""Training runs: batches in, curves out."""
