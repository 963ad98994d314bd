"""The ONNX Runtime adapter, for inference on the CPU. It uses only what one elsewhere could."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib.util import find_spec
from typing import Any, Literal, NoReturn

import numpy as np
import onnxruntime

from pytest_dlbench.adapter import Array, Built, Modules, Shape, TensorInfo, Timer
from pytest_dlbench.errors import CannotRun, NotInstalled
from pytest_dlbench.frameworks.host_timer import HostTimer
from pytest_dlbench.frameworks.onnxruntime import sessions
from pytest_dlbench.frameworks.onnxruntime.sessions import Session, Value
from pytest_dlbench.settings import Cell

_FLOATS = {"fp64": "float64", "fp32": "float32", "fp16": "float16"}
_NAMES = {native: name for name, native in _FLOATS.items()}


def _inference_only(*args: Any, **kwargs: Any) -> NoReturn:
    raise CannotRun("ONNX Runtime runs inference only")


class _NoModules:
    """A graph's weights are constants, which the runtime folds and reorders."""

    has_modes = False

    def __init__(self) -> None:
        self.variables: dict[str, Any] = {}
        self.parts: list[Any] = []

    def prepare(self, dtype: str, training: bool, seed: int) -> None:
        pass

    def watched(self, watch: Any, dtype: str) -> AbstractContextManager[None]:
        return nullcontext()

    def restore(self) -> None:
        pass


class OnnxRuntimeAdapter:
    name = "onnxruntime"
    modes: tuple[str, ...] = ("graph",)
    usual_mode = "graph"
    opaque = True
    channels_last = False
    has_strides = False
    seeds_cheaply = True

    record = tap = autocast = loss = trainer = stock_model = staticmethod(_inference_only)
    parameter = optimizer = epsilon_at = device_memory = staticmethod(_inference_only)
    trace = staticmethod(sessions.trace)

    def __init__(self) -> None:
        # The runtime does not bring it along, so the modules that need it are imported late.
        if find_spec("onnx") is None:
            raise NotInstalled("onnx is not installed: run `pip install onnx`")

    def open(self, *arguments: Any) -> Any:
        from pytest_dlbench.frameworks.onnxruntime import files

        return files.open_model(*arguments)

    def versions(self) -> dict[str, str]:
        return {"onnxruntime": onnxruntime.__version__}

    def devices(self) -> list[str]:
        return ["cpu"]

    def device_name(self, device: str) -> str | None:
        return None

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

    def exploring(self, dtype: str, may_compile: bool = False) -> AbstractContextManager[None]:
        return nullcontext()

    def threads(self) -> int:
        return sessions.threads()

    def seed(self, seed: int) -> None:
        pass

    def classify(self, error: BaseException) -> Literal["memory", "dtype"] | None:
        text = str(error)
        return "memory" if "Failed to allocate" in text or "bad_alloc" in text else None

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, Value)

    def describe(self, tensor: Value) -> TensorInfo:
        dtype = _NAMES.get(tensor.dtype.name, tensor.dtype.name)
        return TensorInfo(tensor.shape, dtype, "cpu", tensor.nbytes, None, False)

    def tensor(self, array: Array, dtype: str, device: str, strides: Shape | None = None) -> Value:
        return np.array(array, self.native_dtype(dtype), order="C").view(Value)

    def refill(self, tensor: Value, array: Array) -> Value:
        tensor[...] = array
        return tensor

    def copy(self, tensor: Value) -> Value:
        return tensor.copy()

    def as_real(self, tensor: Value) -> Value:
        return tensor

    def to_numpy(self, tensor: Value) -> Array:
        return np.array(tensor, np.float32 if tensor.dtype == np.float16 else None)

    def is_module(self, value: object) -> bool:
        return False

    def modules(self, found: Mapping[str, Any]) -> Modules:
        return _NoModules()

    def is_lazy(self, module: Any) -> bool:
        return False

    def in_mode(self, fn: Callable[..., Any], training: bool) -> Callable[..., Any]:
        return fn

    def no_gradients(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def compiled(
        self, fn: Callable[..., Any], mode: str, variables: Sequence[Any]
    ) -> Callable[..., Any]:
        return fn

    def products(self, run: Callable[[], object]) -> list[int] | None:
        return None

    def release(self) -> None:
        pass

    def timer(self, device: str) -> Timer:
        return HostTimer()

    def build(self, layer: Any, shapes: Sequence[Shape]) -> Built:
        from pytest_dlbench.frameworks.onnxruntime import graphs

        return Built(Session(graphs.serialised(layer, shapes)), lambda held: layer.weights())

    def stock_models(self) -> Collection[str]:
        return ()

    def sample_shape(self, model: Any) -> Shape | None:
        return None
