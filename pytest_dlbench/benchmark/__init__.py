"""Takes one benchmark from a callable to a result: check, time, check again."""
