"""Everything that has to be tried on a real GPU. `python -m experiments.gpu --help` says how."""
