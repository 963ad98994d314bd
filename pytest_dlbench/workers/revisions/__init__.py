"""The code that each side of a comparison runs: its copy, its imports and its tests."""
