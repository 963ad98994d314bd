"""The JAX adapter. It uses only what an adapter in another package could."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from time import perf_counter
from typing import Any, Literal

import jax
from jax._src import xla_bridge

from pytest_dlbench.adapter import (
    Built,
    Modules,
    Shape,
    SupportsAutograd,
    SupportsCompiling,
    SupportsLargeTensors,
    SupportsMemory,
    SupportsNarrowParts,
    SupportsPytrees,
    SupportsTracing,
    SupportsTraining,
    SupportsZoo,
    Timer,
    lacking,
)
from pytest_dlbench.decoding import Decoder, SupportsDecoding
from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.frameworks.jax import (
    autograd,
    compiling,
    layers,
    libraries,
    memory,
    modules,
    narrowing,
    optimizers,
    profiler,
    pytrees,
    tensors,
    training,
    zoo_decoding,
)
from pytest_dlbench.frameworks.jax.library_modules import LibraryModules
from pytest_dlbench.frameworks.jax.modules import Module
from pytest_dlbench.profiling import SupportsProfiling
from pytest_dlbench.settings import Cell, usable_cores
from pytest_dlbench.zoo import caching

_THREADS = "PJRT_NPROC"
# Half precisions keep JAX's default, since XLA does not fuse a product at any other precision.
_PRODUCTS = {"fp32": "highest", "tf32": "tensorfloat32"}
# JAX has no exception class for either of these.
_OUT_OF_MEMORY = ("RESOURCE_EXHAUSTED", "Out of memory")
_NO_KERNEL = re.compile("Unsupported dtype|The precision .* is not supported by")


class JaxAdapter(
    SupportsAutograd,
    SupportsCompiling,
    SupportsLargeTensors,
    SupportsTraining,
    SupportsNarrowParts,
    SupportsPytrees,
    SupportsTracing,
    SupportsMemory,
    SupportsZoo,
    SupportsDecoding,
    SupportsProfiling,
):
    """JAX, on CPUs and CUDA devices."""

    name = "jax"
    modes: tuple[str, ...] = ("eager", "jit")
    usual_mode = "jit"
    other_packages = ("jaxlib", "ml_dtypes", "opt_einsum", "flax", "equinox")
    channels_last = True
    compiles_each_shape = True

    arrays = jax.numpy

    random = staticmethod(tensors.random)
    cast = staticmethod(tensors.cast)
    detached = staticmethod(tensors.detached)
    native_device = staticmethod(tensors.native_device)
    native_dtype = staticmethod(tensors.native_dtype)
    describe = staticmethod(tensors.describe)
    tensor = staticmethod(tensors.create)
    refill = staticmethod(tensors.refill)
    as_real = staticmethod(tensors.as_real)
    to_numpy = staticmethod(tensors.to_numpy)
    open_pytree = staticmethod(pytrees.open_pytree)
    record = staticmethod(autograd.JaxTape)
    tap = staticmethod(autograd.tap)
    converted = staticmethod(narrowing.converted)
    narrowed = staticmethod(narrowing.narrowed)
    compiling_quickly = staticmethod(compiling.quickly)
    autocast = staticmethod(training.autocast)
    compiled = staticmethod(training.compiled)
    loss = staticmethod(training.loss)
    trainer = staticmethod(training.trainer)
    parameter = staticmethod(optimizers.parameter)
    optimizer = staticmethod(optimizers.optimizer)
    epsilon_at = staticmethod(optimizers.epsilon_at)
    profiler = staticmethod(profiler.profiler)
    device_memory = staticmethod(memory.peak_memory)

    def __init__(self) -> None:
        # Or it reserves three quarters of the card.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

    def versions(self) -> dict[str, str]:
        return {"jax": jax.__version__}

    def devices(self) -> list[str]:
        return ["cpu", *(f"cuda{index}" for index in range(len(tensors.gpus())))]

    def device_name(self, device: str) -> str | None:
        return None if device == "cpu" else str(self.native_device(device).device_kind)

    def lacks(self, device: str, precision: str) -> str | None:
        return lacking(
            device, precision, lambda: float(self.native_device(device).compute_capability)
        )

    @contextmanager
    def configured(self, cell: Cell, threads: int | None) -> Iterator[None]:
        if threads not in (None, self.threads()):
            if xla_bridge.backends_are_initialized():
                raise DlbenchError(
                    "JAX fixed its thread count when it was first used, before dlbench could set "
                    f"it. Run with {_THREADS}={threads} as well."
                )
            os.environ[_THREADS] = str(threads)
        products = _PRODUCTS.get(cell.precision, jax.config.jax_default_matmul_precision)
        with (
            jax.default_device(self.native_device(cell.device)),
            jax.default_matmul_precision(products),
        ):
            yield

    def exploring(self, dtype: str, may_compile: bool = False) -> AbstractContextManager[None]:
        context: AbstractContextManager[None] = nullcontext()
        if dtype == "fp64":
            context = jax.enable_x64(True)
        elif dtype == "fp32" and jax.config.jax_default_matmul_precision is None:
            context = jax.default_matmul_precision("highest")  # An oracle's must not be TF32.
        return context

    def in_float64(self) -> AbstractContextManager[None]:
        return self.exploring("fp64")

    def threads(self) -> int:
        return int(os.environ.get(_THREADS) or os.environ.get("NPROC") or usable_cores())

    def classify(self, error: BaseException) -> Literal["memory", "dtype"] | None:
        if isinstance(error, jax.errors.JaxRuntimeError):
            return "memory" if any(text in str(error) for text in _OUT_OF_MEMORY) else None
        if isinstance(error, NotImplementedError | ValueError) and _NO_KERNEL.search(str(error)):
            return "dtype"
        return None

    def is_tensor(self, value: object) -> bool:
        # A random key is no tensor: `open_pytree` deals with it.
        return isinstance(value, jax.Array) and not tensors.is_key(value)

    def copy(self, tensor: Any) -> Any:
        return tensor  # Arrays are immutable.

    def is_module(self, value: object) -> bool:
        return isinstance(value, Module)

    def is_pytree_module(self, value: object) -> bool:
        return libraries.is_module(value)

    def modules(self, found: Mapping[str, Any]) -> Modules:
        if any(map(libraries.is_module, found.values())):
            return LibraryModules(found)
        return modules.JaxModules(found)

    def timer(self, device: str) -> Timer:
        return _BlockingTimer()

    def trace(self, run: Callable[[], object], path: Path) -> Path:
        with jax.profiler.trace(path, create_perfetto_trace=True):
            _BlockingTimer()(run)
        return path

    def release(self) -> None:
        jax.clear_caches()

    def decoder(self, model: Any) -> Decoder | None:
        if not caching.is_decoder(model):
            return None
        return caching.ZooDecoder(self, model, zoo_decoding.runner)

    def build(self, layer: Any, shapes: Sequence[Shape]) -> Built:
        return layers.build(layer, shapes)


class _BlockingTimer:
    """Times a call by the wall clock, until what it returned is ready.

    A device runs its computations in order, so the last one's result stands for them all.
    """

    name = "wall clock"

    def __call__(self, run: Callable[[], object]) -> float:
        _wait_for_all()
        start = perf_counter()
        if results := [leaf for leaf in jax.tree.leaves(run()) if isinstance(leaf, jax.Array)]:
            jax.block_until_ready(results)
        else:
            _wait_for_all()
        return perf_counter() - start


def _wait_for_all() -> None:
    jax.block_until_ready(jax.live_arrays())
    jax.effects_barrier()
