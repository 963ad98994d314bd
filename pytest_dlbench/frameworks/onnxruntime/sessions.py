"""A graph as a callable."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import psutil

RUNTIME = f"ONNX Runtime {onnxruntime.__version__}"

# It raises every error too, and would print it a second time.
_FATAL_ONLY = 4
_EXTERNAL_DATA_FOLDER = "session.model_external_initializers_file_folder_path"
# The runtime has no exception class for this.
_OUT_OF_MEMORY = ("Failed to allocate", "bad_alloc")
# Its status code, the file's path, and the C++ function that raised.
_PREAMBLES = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : |Load model from .*? failed:"
    r"|onnxruntime::\S+\(.*?<lambda\(\)> |\S+\.(?:cc|h):\d+ (?:[^(]{0,200}\(.*?\)(?: const)? )?"
)
# An error may hold the whole graph.
_LONGEST_QUOTE = 300


class OnnxTensor(np.ndarray[Any, Any]):
    """A NumPy array that the runtime takes or gives. The class tells it from other constants."""


@dataclass
class _Options:
    """What new sessions are started with.

    While `trace` is set, calls go to sessions that profile, which are kept in `traced`.
    """

    threads: int | None = None
    trace: Path | None = None
    traced: dict["OnnxSession", Any] = field(default_factory=dict)


OPTIONS = _Options()


def threads() -> int:
    """By default the runtime's own choice: the physical cores."""
    return OPTIONS.threads or psutil.cpu_count(logical=False) or 1


def start(model: bytes | str, folder: Path | None = None, trace: Path | None = None) -> Any:
    """`folder` holds the external data of a model that is given as bytes."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads()
    options.log_severity_level = _FATAL_ONLY
    if folder and isinstance(model, bytes):
        options.add_session_config_entry(_EXTERNAL_DATA_FOLDER, str(folder))
    if trace:
        options.enable_profiling = True
        options.profile_file_prefix = str(trace)
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def returned(outputs: Sequence[Any]) -> Any:
    """A graph's outputs as its callable returns them."""
    values = [_as_tensors(y) for y in outputs]
    return values[0] if len(values) == 1 else values


def _as_tensors(value: Any) -> Any:
    """Maps are left as they are, since walking through them would be on the clock."""
    if isinstance(value, np.ndarray):
        return value.view(OnnxTensor)
    if isinstance(value, list) and value and isinstance(value[0], np.ndarray):
        return [part.view(OnnxTensor) for part in value]
    return value


def is_out_of_memory(error: BaseException) -> bool:
    return any(text in str(error) for text in _OUT_OF_MEMORY)


def quote(error: BaseException) -> str:
    """An error's cause on one line."""
    text = _PREAMBLES.sub("", " ".join(str(error).split()))
    return text[:_LONGEST_QUOTE].rstrip(". ") or type(error).__name__


class OnnxSession:
    """A graph as a callable. It is optimised on the first call, which counts as compiling.

    `fixed` has the values of those inputs that are not arguments.
    """

    def __init__(
        self, model: bytes | str, folder: Path | None = None, fixed: Mapping[str, Any] | None = None
    ) -> None:
        self._model = model
        self._folder = folder
        self._fixed = fixed or {}
        self._session: Any = None
        self._names: list[str] = []

    def loading_error(self, error: Exception) -> Exception:
        """What to raise in the place of the runtime's error."""
        return error

    def running_error(self, error: Exception) -> Exception:
        return error

    def _start(self) -> Any:
        try:
            session = start(self._model, self._folder, OPTIONS.trace)
        except Exception as error:
            raise (error if is_out_of_memory(error) else self.loading_error(error)) from None
        self._names = [x.name for x in session.get_inputs() if x.name not in self._fixed]
        return session

    def __call__(self, *inputs: Any) -> Any:
        if OPTIONS.trace:
            session = OPTIONS.traced[self] = OPTIONS.traced.get(self) or self._start()
        else:
            session = self._session = self._session or self._start()
        feed = dict(zip(self._names, inputs, strict=True), **self._fixed)
        try:
            return returned(session.run(None, feed))
        except Exception as error:
            raise (error if is_out_of_memory(error) else self.running_error(error)) from None


def trace(run: Callable[[], object], path: Path) -> Path:
    OPTIONS.trace = path
    try:
        run()
        run()  # The first has the session's start in it.
        return Path(next(iter(OPTIONS.traced.values())).end_profiling())
    finally:
        OPTIONS.trace = None
        OPTIONS.traced = {}
