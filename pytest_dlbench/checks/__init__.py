"""Shows that code is right before it is timed. `gate.Gate` is the way in.

Everything here works on NumPy arrays and reaches a framework only through its adapter.
"""
