"""One module for each kind of benchmark. `benchmark.run` takes any of them to a result."""
