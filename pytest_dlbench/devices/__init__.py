"""NVIDIA's driver and NVML, read and never set. Nothing here needs a framework, or a GPU."""
