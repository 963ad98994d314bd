"""Rerunnable measurements of dlbench itself. The figures in docs/ come from these."""
