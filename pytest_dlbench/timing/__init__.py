"""Turns a workload and a timer into samples. It knows nothing of frameworks."""
