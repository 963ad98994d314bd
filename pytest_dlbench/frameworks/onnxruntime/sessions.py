"""A graph as a callable."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import psutil

_ERRORS_ONLY = 3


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


class OnnxSession:
    """A graph as a callable. It is optimised on the first call, which counts as compiling."""

    def __init__(self, model: bytes | str) -> None:
        self._model = model
        self._session: Any = None
        self._names: list[str] = []

    def _start(self) -> Any:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads()
        options.log_severity_level = _ERRORS_ONLY
        if OPTIONS.trace:
            options.enable_profiling = True
            options.profile_file_prefix = str(OPTIONS.trace)
        session = onnxruntime.InferenceSession(self._model, options, ["CPUExecutionProvider"])
        self._names = [given.name for given in session.get_inputs()]
        return session

    def __call__(self, *inputs: OnnxTensor) -> Any:
        if OPTIONS.trace:
            session = OPTIONS.traced[self] = OPTIONS.traced.get(self) or self._start()
        else:
            session = self._session = self._session or self._start()
        outputs = session.run(None, dict(zip(self._names, inputs, strict=True)))
        values = [y.view(OnnxTensor) for y in outputs if isinstance(y, np.ndarray)]
        return values[0] if len(values) == 1 else values


def trace(run: Callable[[], object], path: Path) -> Path:
    OPTIONS.trace = path
    try:
        run()
        run()  # The first has the session's start in it.
        return Path(next(iter(OPTIONS.traced.values())).end_profiling())
    finally:
        OPTIONS.trace = None
        OPTIONS.traced = {}
