"""NumPy arrays, for what ranks exchange over MPI. It has no layers and no gradients."""

import cProfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from pytest_dlbench.adapter import Array, Shape, SupportsTracing, TensorInfo, Timer
from pytest_dlbench.frameworks.host_timer import HostTimer
from pytest_dlbench.settings import Cell, usable_cores


class NumPyAdapter(SupportsTracing):
    """NumPy arrays on the CPU."""

    name = "numpy"

    def __init__(self) -> None:
        self._threads: int | None = None

    def versions(self) -> dict[str, str]:
        return {"numpy": np.__version__}

    def devices(self) -> list[str]:
        return ["cpu"]

    def lacks(self, device: str, precision: str) -> str | None:
        return None if precision == "fp32" else "MPI has no arithmetic narrower than fp32"

    def native_device(self, device: str) -> str:
        return device

    def native_dtype(self, dtype: str) -> Any:
        return np.dtype(dtype.replace("fp", "float"))

    @contextmanager
    def configured(self, cell: Cell, threads: int | None) -> Iterator[None]:
        self._threads = threads
        with threadpool_limits(threads):
            yield

    def threads(self) -> int:
        return self._threads or usable_cores()

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, np.ndarray)

    def describe(self, tensor: Array) -> TensorInfo:
        dtype = tensor.dtype.name.replace("float", "fp")
        return TensorInfo(tensor.shape, dtype, "cpu", tensor.nbytes, None, False)

    def tensor(self, array: Array, dtype: str, device: str, strides: Shape | None = None) -> Array:
        return np.array(array, self.native_dtype(dtype), order="C")

    def refill(self, tensor: Array, array: Array) -> Array:
        tensor[...] = array
        return tensor

    def copy(self, tensor: Array) -> Array:
        return tensor.copy()

    to_numpy = copy

    def timer(self, device: str) -> Timer:
        return HostTimer()

    def trace(self, run: Callable[[], object], path: Path) -> Path:
        """NumPy has no profiler of its own, so this is Python's."""
        file = path.with_name(f"{path.name}.prof")
        with cProfile.Profile() as profile:
            run()
        profile.dump_stats(file)
        return file
