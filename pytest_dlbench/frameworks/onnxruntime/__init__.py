"""The ONNX Runtime adapter, for inference on the CPU. It uses only what one elsewhere could."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

import numpy as np
import onnxruntime

from pytest_dlbench.adapter import (
    Array,
    Built,
    ModelFile,
    Shape,
    SupportsModelFiles,
    SupportsTracing,
    SupportsZoo,
    TensorInfo,
    Timer,
)
from pytest_dlbench.errors import NotInstalled
from pytest_dlbench.frameworks.host_timer import HostTimer
from pytest_dlbench.frameworks.onnxruntime import sessions
from pytest_dlbench.frameworks.onnxruntime.sessions import OnnxSession, OnnxTensor
from pytest_dlbench.inputs import Dim
from pytest_dlbench.settings import Cell

_FLOATS = {"fp64": "float64", "fp32": "float32", "fp16": "float16"}
_NAMES = {native: name for name, native in _FLOATS.items()}


class OnnxRuntimeAdapter(SupportsTracing, SupportsZoo, SupportsModelFiles):
    """ONNX Runtime, which runs whole graphs in fp32."""

    name = "onnxruntime"
    modes: tuple[str, ...] = ("graph",)
    usual_mode = "graph"

    trace = staticmethod(sessions.trace)

    def __init__(self) -> None:
        # The runtime does not bring it along, so the modules that need it are imported late.
        if find_spec("onnx") is None:
            raise NotInstalled("onnx is not installed: run `pip install onnx`")

    def open_model(self, path: Path, batch: Dim, sample: Shape | None) -> ModelFile:
        from pytest_dlbench.frameworks.onnxruntime import files

        return files.open_model(path, batch, sample)

    def versions(self) -> dict[str, str]:
        return {"onnxruntime": onnxruntime.__version__}

    def devices(self) -> list[str]:
        return ["cpu"]

    def lacks(self, device: str, precision: str) -> str | None:
        # Given fp16, it mostly casts to fp32 and back, which would be timed under a false name.
        return None if precision == "fp32" else "ONNX Runtime computes in fp32 on the CPU"

    def native_device(self, device: str) -> Any:
        return "CPUExecutionProvider"

    def native_dtype(self, dtype: str) -> Any:
        return np.dtype(_FLOATS.get(dtype, dtype))

    @contextmanager
    def configured(self, cell: Cell, threads: int | None) -> Iterator[None]:
        before, sessions.OPTIONS.threads = sessions.OPTIONS.threads, threads
        try:
            yield
        finally:
            sessions.OPTIONS.threads = before

    def threads(self) -> int:
        return sessions.threads()

    def classify(self, error: BaseException) -> Literal["memory", "dtype"] | None:
        return "memory" if sessions.is_out_of_memory(error) else None

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, OnnxTensor)

    def describe(self, tensor: OnnxTensor) -> TensorInfo:
        dtype = _NAMES.get(tensor.dtype.name, tensor.dtype.name)
        return TensorInfo(tensor.shape, dtype, "cpu", tensor.nbytes, None, False)

    def tensor(
        self, array: Array, dtype: str, device: str, strides: Shape | None = None
    ) -> OnnxTensor:
        return np.array(array, self.native_dtype(dtype), order="C").view(OnnxTensor)

    def refill(self, tensor: OnnxTensor, array: Array) -> OnnxTensor:
        tensor[...] = array
        return tensor

    def copy(self, tensor: OnnxTensor) -> OnnxTensor:
        return tensor.copy()

    def to_numpy(self, tensor: OnnxTensor) -> Array:
        if tensor.dtype == object:
            return np.array(tensor, str)  # An array of objects has only their addresses to hash.
        return np.array(tensor, np.float32 if tensor.dtype == np.float16 else None)

    def timer(self, device: str) -> Timer:
        return HostTimer()

    def build(self, layer: Any, shapes: Sequence[Shape]) -> Built:
        from pytest_dlbench.frameworks.onnxruntime import graphs

        return Built(OnnxSession(graphs.serialised(layer, shapes)), lambda held: layer.weights())
