"""torch's process-wide state: set for a benchmark, and put back afterwards."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from pytest_dlbench.frameworks.torch import inference, tensors, triton_precision
from pytest_dlbench.frameworks.torch.eager_mode import EagerMode
from pytest_dlbench.frameworks.torch.subclasses import PlainOperators
from pytest_dlbench.settings import Cell

# Past this many variants of one function, torch.compile silently runs it eagerly. Its own limit of
# eight is soon reached, since all the modules of a class share their code.
MOST_COMPILED_VARIANTS = 256

# Newer torch can lower fp32 through each of these. Parents come before their children.
_FP32_BACKENDS = (
    "backends",
    "backends.cudnn",
    "backends.mkldnn",
    "backends.cuda.matmul",
    "backends.cudnn.conv",
    "backends.cudnn.rnn",
    "backends.mkldnn.matmul",
    "backends.mkldnn.conv",
    "backends.mkldnn.rnn",
)


@contextmanager
def configured(cell: Cell, threads: int | None) -> Iterator[None]:
    device = tensors.native_device(cell.device)
    with ExitStack() as stack:
        stack.callback(_set_threads, torch.get_num_threads())
        _set_threads(threads)
        gpus = [] if device.type == "cpu" else [device.index]
        stack.enter_context(torch.random.fork_rng(gpus, device_type="cuda"))
        if gpus:
            stack.enter_context(torch.cuda.device(device))
        stack.enter_context(_tf32(cell.precision == "tf32"))
        if gpus and cell.precision == "fp32":
            stack.enter_context(triton_precision.without_tf32())
        stack.enter_context(torch.autocast(device.type, enabled=False))
        stack.enter_context(inference.switched_off())
        if "torch._dynamo" in sys.modules:
            # Otherwise earlier tests decide what is timed: a compiled function turns to generic
            # kernels at its second shape, and silently runs eagerly after its eighth variant.
            config: Any = torch._dynamo.config
            stack.enter_context(
                config.patch(
                    automatic_dynamic_shapes=False, cache_size_limit=MOST_COMPILED_VARIANTS
                )
            )
        yield


def _set_threads(threads: int | None) -> None:
    # Setting the count resizes thread pools, even if it is the same.
    if threads is not None and threads != torch.get_num_threads():
        torch.set_num_threads(threads)


@contextmanager
def _tf32(allowed: bool) -> Iterator[None]:
    undo: list[Callable[[], object]] = []
    # torch refuses to read these older switches once the newer ones disagree with them.
    with suppress(RuntimeError):
        undo.append(
            partial(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        )
    with suppress(RuntimeError):
        cudnn = torch.backends.cudnn
        undo.append(partial(set_flag, cudnn, "allow_tf32", cudnn.allow_tf32))
    backends = []
    for path in _FP32_BACKENDS:
        with suppress(AttributeError):
            backend = attrgetter(path)(torch)
            undo.append(partial(set_flag, backend, "fp32_precision", backend.fp32_precision))
            backends.append(backend)
    try:
        for backend in backends:
            set_flag(backend, "fp32_precision", "none")
        torch.set_float32_matmul_precision("high" if allowed else "highest")
        set_flag(torch.backends.cudnn, "allow_tf32", allowed)
        yield
    finally:
        for step in undo:
            step()


def set_flag(backend: Any, name: str, value: object) -> None:
    """torch's test helpers freeze the flags against code that, unlike this, leaves them changed."""
    with torch.backends.__allow_nonbracketed_mutation():
        setattr(backend, name, value)


def seed(seed: int) -> None:
    # `torch.manual_seed` would also reseed GPUs whose state `configured` does not put back.
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        torch.cuda.manual_seed(seed)


def random_state() -> bytes:
    states = [torch.get_rng_state()]
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        states.append(torch.cuda.get_rng_state())
    return torch.cat(states).numpy().tobytes()


@contextmanager
def with_eager_draws() -> Iterator[None]:
    """Dynamo does not compile again for Inductor's settings, but does for `warn_only`.

    Changing that switch therefore keeps the user's backend and options, and the timed code too.
    """
    if "torch._dynamo" not in sys.modules:
        yield
        return
    from torch._inductor import config

    is_deterministic = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    # The public function would also overwrite Inductor's own switch.
    torch._C._set_deterministic_algorithms(is_deterministic, warn_only=not warn_only)
    try:
        with config.patch(fallback_random=True):
            yield
    finally:
        torch._C._set_deterministic_algorithms(is_deterministic, warn_only=warn_only)


@contextmanager
def exploring(dtype: str, may_compile: bool = False) -> Iterator[None]:
    with ExitStack() as stack:
        if "torch._dynamo" in sys.modules and not may_compile:
            stack.enter_context(torch.compiler.set_stance("eager_on_recompile"))
        if dtype == "fp64" and not may_compile:
            stack.enter_context(_Widen())
            stack.enter_context(PlainOperators(torch.float64))
        yield


class _Widen(TorchFunctionMode):
    """Lets float64 arguments meet the narrower constants that a function closes over."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        try:
            return func(*args, **kwargs)
        except RuntimeError:
            dtypes = {a.dtype for a in (*args, *kwargs.values()) if _is_float(a)}
            # Widening the target of an in-place call would send the result to a copy.
            writes = getattr(func, "__name__", "").endswith("_") and _is_float(args[0])
            if len(dtypes) < 2 or torch.float64 not in dtypes or "out" in kwargs:
                raise
            if writes and args[0].dtype != torch.float64:
                raise
        return func(*map(_widen, args), **{name: _widen(a) for name, a in kwargs.items()})


class KeepFloat64(EagerMode):  # type: ignore[no-untyped-call]
    """Turns casts to fp32 into casts to float64.

    Many models cast to fp32 for a norm or a softmax, and mean "wider than the rest".
    """

    _spares_narrower = False

    @classmethod
    @contextmanager
    def only_from_float64(cls) -> Iterator[None]:
        """In here some code runs in a narrower dtype, and its casts are left alone."""
        before, cls._spares_narrower = cls._spares_narrower, True
        try:
            yield
        finally:
            cls._spares_narrower = before

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        narrows = kwargs.get("dtype") is torch.float32 and func is torch.ops.aten._to_copy.default
        if narrows and (args[0].dtype == torch.float64 or not self._spares_narrower):
            kwargs = kwargs | {"dtype": torch.float64}
        return func(*args, **kwargs)


def _is_float(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def _widen(value: Any) -> Any:
    return value.double() if _is_float(value) else value
