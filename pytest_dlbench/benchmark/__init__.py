"""Takes one benchmark from what a test gave to a result. `run.py` is the lifecycle."""
