"""TensorFlow's process-wide state: set for a benchmark, and put back afterwards.

TensorFlow and Keras can set their seeds but not read them back, hence the private names.
"""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import keras
import tensorflow as tf
from keras.src.backend.common import global_state
from keras.src.random.seed_generator import GLOBAL_SEED_GENERATOR
from tensorflow.python.eager import context

from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.frameworks.tensorflow import tensors
from pytest_dlbench.settings import Cell

wait_for_host = context.async_wait


@contextmanager
def configured(cell: Cell, threads: int | None) -> Iterator[None]:
    if threads is not None:
        _set_threads(threads)
    experimental = tf.config.experimental
    with ExitStack() as stack:
        was_enabled = experimental.tensor_float_32_execution_enabled()
        stack.callback(experimental.enable_tensor_float_32_execution, was_enabled)
        experimental.enable_tensor_float_32_execution(cell.precision == "tf32")
        stack.enter_context(_own_random_state())
        stack.enter_context(tf.device(tensors.native_device(cell.device)))
        yield


def _set_threads(threads: int) -> None:
    if os.environ.get("TF_NUM_INTRAOP_THREADS") == str(threads):
        return
    try:
        tf.config.threading.set_intra_op_parallelism_threads(threads)
    except RuntimeError as error:
        raise DlbenchError(
            "TensorFlow fixed its thread count when it was first used, before dlbench could set "
            f"it. Drop --dl-threads and run with TF_NUM_INTRAOP_THREADS={threads} instead."
        ) from error


@contextmanager
def _own_random_state() -> Iterator[None]:
    eager = context.context()
    seed = eager._seed
    generator = getattr(eager, "_rng", None)
    keras_generator = global_state.get_global_attribute(GLOBAL_SEED_GENERATOR)
    try:
        yield
    finally:
        tf.random.set_seed(seed)
        eager._rng = generator
        global_state.set_global_attribute(GLOBAL_SEED_GENERATOR, keras_generator)


class _LazyGenerator(keras.random.SeedGenerator):  # type: ignore[misc]
    """Keras's global generator. It costs a variable to make, and most code never draws from it."""

    def __init__(self, seed: int) -> None:
        self._first = seed
        self._made: keras.random.SeedGenerator | None = None

    def next(self, ordered: bool = True) -> object:
        if self._made is None:
            with tf.init_scope():
                self._made = keras.random.SeedGenerator(self._first)
        return self._made.next(ordered)


def seed(seed: int) -> None:
    tf.random.set_seed(seed)
    global_state.set_global_attribute(GLOBAL_SEED_GENERATOR, _LazyGenerator(seed))


def release() -> None:
    """Each kernel that has run keeps its own copy of reordered weights."""
    context.context().clear_kernel_cache()
