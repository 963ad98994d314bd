"""Checks of a training step, and of an optimizer."""
