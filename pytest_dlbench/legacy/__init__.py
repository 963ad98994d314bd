"""The files and the tool protocol of dlbench and GpuDLBenchmark."""
