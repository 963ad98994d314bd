"""Between NumPy arrays and TensorFlow tensors."""

import math
from types import SimpleNamespace
from typing import Any, Literal

import numpy as np
import tensorflow as tf

from pytest_dlbench.adapter import Array, TensorInfo

_FLOATS = {
    "fp64": "float64",
    "fp32": "float32",
    "fp16": "float16",
    "bf16": "bfloat16",
    "fp8_e4m3": "float8_e4m3fn",
    "fp8_e5m2": "float8_e5m2",
}
_NAMES = {native: name for name, native in _FLOATS.items()}


def native_dtype(dtype: str) -> Any:
    return tf.as_dtype(_FLOATS.get(dtype, dtype))


def dtype_name(native: Any) -> str:
    return str(_NAMES.get(native.name, native.name))


def native_device(device: str) -> str:
    return "/CPU:0" if device == "cpu" else device.replace("cuda", "/GPU:")


def describe(tensor: Any) -> TensorInfo:
    wants_gradient = bool(getattr(tensor, "trainable", False))
    if not isinstance(tensor, tf.Tensor | tf.Variable):
        tensor = tf.convert_to_tensor(tensor)
    place = tf.DeviceSpec.from_string(tensor.device)
    shape = tuple(tensor.shape)
    return TensorInfo(
        shape=shape,
        dtype=dtype_name(tensor.dtype),
        device=f"cuda{place.device_index}" if place.device_type == "GPU" else "cpu",
        nbytes=math.prod(shape) * tensor.dtype.size,
        strides=None,
        wants_gradient=wants_gradient,
    )


def create(array: Array, dtype: str, device: str, strides: tuple[int, ...] | None = None) -> Any:
    with tf.device(native_device(device)):
        # The copy keeps a tensor from sharing memory with an array that the check goes on to use.
        return tf.identity(np.array(array, dtype=native_dtype(dtype).as_numpy_dtype))


def refill(tensor: Any, array: Array) -> Any:
    info = describe(tensor)
    return create(array, info.dtype, info.device)


def as_real(tensor: Any) -> Any:
    tensor = tf.convert_to_tensor(tensor)
    if not tensor.dtype.is_complex:
        return tensor
    return tf.stack([tf.math.real(tensor), tf.math.imag(tensor)], axis=-1)


def to_numpy(tensor: Any) -> Array:
    dense = tf.convert_to_tensor(tensor)
    narrow = dense.dtype.name in _NAMES and dense.dtype.size < 4
    return np.asarray((tf.cast(dense, tf.float32) if narrow else dense).numpy())


def random(kind: Literal["normal", "uniform"], count: int, seed: int, device: str) -> Any:
    draw = tf.random.stateless_normal if kind == "normal" else tf.random.stateless_uniform
    with tf.device(native_device(device)):
        return draw([count], [seed, 0], dtype=tf.float32)


def cast(tensor: Any, dtype: str) -> Any:
    return tf.cast(detached(tensor), native_dtype(dtype))


def detached(tensor: Any) -> Any:
    return tf.convert_to_tensor(tensor)


# TensorFlow's own NumPy namespace would change how every operator promotes dtypes.
ARRAYS = SimpleNamespace(
    abs=tf.abs,
    amax=tf.reduce_max,
    amin=tf.reduce_min,
    tile=tf.tile,
    clip=tf.clip_by_value,
    concatenate=lambda tensors, axis=0: tf.concat(tensors, axis),
    count_nonzero=tf.math.count_nonzero,
    max=tf.reduce_max,
    reshape=tf.reshape,
    vdot=lambda one, other: tf.reduce_sum(one * other),
    zeros_like=tf.zeros_like,
)
