"""Operators with a planted fault, and correct ones that are awkward to check."""
