"""Finds the causes of a slowdown in the difference between the two sides' profiles."""
