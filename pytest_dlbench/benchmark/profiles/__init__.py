"""Profiles a workload in the place of timing it, so that a slower test can explain itself."""
