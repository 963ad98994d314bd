"""The CPU, NVIDIA's driver and NVML, which are only read. None of it needs a framework or a GPU."""
