"""The files and the tool protocol of two older suites: the first dlbench, and GpuDLBenchmark."""
