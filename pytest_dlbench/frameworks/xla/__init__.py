"""Reads the traces of XLA's profiler, which TensorFlow and JAX share. It is not an adapter."""
