"""Between NumPy arrays and JAX's."""

import pkgutil
from functools import cache
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from pytest_dlbench.adapter import Array, TensorInfo
from pytest_dlbench.errors import DlbenchError

_FLOATS = {
    "fp64": "float64",
    "fp32": "float32",
    "fp16": "float16",
    "bf16": "bfloat16",
    "fp8_e4m3": "float8_e4m3fn",
    "fp8_e5m2": "float8_e5m2",
}
_NAMES = {native: name for name, native in _FLOATS.items()}


class Parameter:
    """An array that a module holds, in a box, so that it can be swapped for another or a tracer."""

    def __init__(self, value: Any, trainable: bool) -> None:
        self.value = value
        self.trainable = trainable


@cache
def gpus() -> list[Any]:
    """Asking JAX starts the CPU's threads too, so it is asked only if it has a CUDA plugin."""
    if not any(module.name.startswith("jax_cuda") for module in pkgutil.iter_modules()):
        return []
    try:
        return list(jax.devices("cuda"))
    except RuntimeError:
        return []


def native_dtype(dtype: str) -> Any:
    return jnp.dtype(_FLOATS.get(dtype, dtype))


def native_device(device: str) -> Any:
    return jax.devices("cpu")[0] if device == "cpu" else gpus()[int(device.removeprefix("cuda"))]


def is_key(value: object) -> bool:
    return isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


def _array(tensor: Any) -> Any:
    return tensor.value if isinstance(tensor, Parameter) else tensor


def describe(tensor: Any) -> TensorInfo:
    array = _array(tensor)
    place = jax.config.jax_default_device if isinstance(array, jax.core.Tracer) else array.device
    return TensorInfo(
        shape=tuple(array.shape),
        dtype=_NAMES.get(array.dtype.name, array.dtype.name),
        device=f"cuda{gpus().index(place)}" if place in gpus() else "cpu",
        nbytes=array.size * array.dtype.itemsize,
        strides=None,
        wants_gradient=isinstance(tensor, Parameter) and tensor.trainable,
    )


def create(array: Array, dtype: str, device: str, strides: tuple[int, ...] | None = None) -> Any:
    # The copy keeps it from sharing memory with an array that the check goes on to use.
    copy = np.array(array, jax.dtypes.canonicalize_dtype(native_dtype(dtype)))
    if copy.dtype.kind in "iu" and copy.itemsize < array.itemsize and (copy != array).any():
        raise DlbenchError(
            f"JAX holds integers in {copy.dtype}, which some of these exceed. Use a smaller range."
        )
    return jax.device_put(copy, native_device(device))


def refill(tensor: Any, array: Array) -> Any:
    info = describe(tensor)
    return create(array, info.dtype, info.device)


def widened(array: Any) -> Any:
    """In at least fp32."""
    return array.astype(jnp.promote_types(array.dtype, jnp.float32))


def as_real(tensor: Any) -> Any:
    return jnp.stack([tensor.real, tensor.imag], axis=-1) if tensor.dtype.kind == "c" else tensor


def to_numpy(tensor: Any) -> Array:
    array = np.asarray(_array(tensor))
    is_narrow = array.dtype.name in _NAMES and array.dtype.itemsize < 4
    return array.astype(np.float32 if is_narrow else array.dtype)


def random(kind: Literal["normal", "uniform"], count: int, seed: int, device: str) -> Any:
    draw = jax.random.normal if kind == "normal" else jax.random.uniform
    with jax.default_device(native_device(device)):
        return draw(jax.random.key(seed), (count,), jnp.float32)


def cast(tensor: Any, dtype: str) -> Any:
    return _array(tensor).astype(jax.dtypes.canonicalize_dtype(native_dtype(dtype)))


def detached(tensor: Any) -> Any:
    return _array(tensor)
