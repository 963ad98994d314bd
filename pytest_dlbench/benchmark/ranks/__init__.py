"""Benchmarks that several ranks run together. Every rank runs the same code, in step."""
