"""A GPU for torch without a driver. It proves logic, and never a figure.

`pytest -p tests.simulated_gpu.plugin` gives that process, and its workers, a device "cuda0". torch
cannot take a backend away again, so the project's own tests use it in subprocesses only.

| Module | Job |
|---|---|
| `card` | Its streams, its memory and its context, and counts of transfers and waits |
| `operators` | torch's operators on it, which run the CPU's kernels |
| `cuda_api` | `torch.cuda`, as far as dlbench and its tests call that |
"""
