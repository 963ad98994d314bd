"""The TensorFlow adapter."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Literal

import tensorflow as tf

# Keras comes second, so that a missing TensorFlow is reported under its own name.
import keras  # isort: skip

from pytest_dlbench.adapter import (
    Built,
    Modules,
    Shape,
    SupportsAutograd,
    SupportsCompiling,
    SupportsFlopCounting,
    SupportsLargeTensors,
    SupportsMemory,
    SupportsNarrowParts,
    SupportsPytrees,
    SupportsStockModels,
    SupportsTracing,
    SupportsTraining,
    SupportsZoo,
    Timer,
    lacking,
)
from pytest_dlbench.decoding import Decoder, SupportsDecoding
from pytest_dlbench.frameworks.host_timer import HostTimer
from pytest_dlbench.frameworks.tensorflow import (
    autograd,
    compiling,
    layer_names,
    layers,
    narrowing,
    networks,
    optimizers,
    profiler,
    profiling,
    pytrees,
    state,
    stock,
    tensors,
    training,
    zoo_decoding,
)
from pytest_dlbench.frameworks.tensorflow.modules import KerasModules
from pytest_dlbench.profiling import SupportsLayerNames, SupportsProfiling
from pytest_dlbench.settings import usable_cores
from pytest_dlbench.zoo import Network, caching

# TensorFlow has no exception class for a kernel that it lacks.
_NO_KERNEL = ("Could not find device for node", "not in the list of allowed")


class TensorFlowAdapter(
    SupportsAutograd,
    SupportsCompiling,
    SupportsLargeTensors,
    SupportsTraining,
    SupportsNarrowParts,
    SupportsPytrees,
    SupportsTracing,
    SupportsMemory,
    SupportsZoo,
    SupportsFlopCounting,
    SupportsStockModels,
    SupportsDecoding,
    SupportsProfiling,
    SupportsLayerNames,
):
    """TensorFlow and Keras, on CPUs and CUDA devices."""

    name = "tensorflow"
    modes: tuple[str, ...] = ("eager", "function", "xla")
    usual_mode = "function"  # As in Keras's `fit` and `predict`.
    other_packages = ("keras", "optree", "google", "absl", "wrapt", "ml_dtypes", "opt_einsum")
    channels_last = True
    compiles_each_shape = True
    flags_gradients = True
    seeds_cheaply = False  # Seeding empties its cache of kernels.

    arrays = tensors.ARRAYS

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
    configured = staticmethod(state.configured)
    seed = staticmethod(state.seed)
    record = staticmethod(autograd.TensorFlowTape)
    tap = staticmethod(autograd.tap)
    converted = staticmethod(narrowing.converted)
    narrowed = staticmethod(narrowing.narrowed)
    compiled = staticmethod(compiling.compiled)
    release = staticmethod(state.release)
    loss = staticmethod(training.loss)
    trainer = staticmethod(training.trainer)
    parameter = staticmethod(optimizers.parameter)
    optimizer = staticmethod(optimizers.optimizer)
    epsilon_at = staticmethod(optimizers.epsilon_at)
    products = staticmethod(profiling.products)
    trace = staticmethod(profiling.trace)
    profiler = staticmethod(profiler.profiler)
    layer_names = staticmethod(layer_names.layer_names)
    stock_models = staticmethod(stock.names)
    stock_model = staticmethod(stock.build)

    def __init__(self) -> None:
        self._gpus = tf.config.get_visible_devices("GPU")
        for gpu in self._gpus:
            # Or it reserves the whole card. This is refused once TensorFlow has been used.
            with suppress(RuntimeError, ValueError):
                tf.config.experimental.set_memory_growth(gpu, True)

    def versions(self) -> dict[str, str]:
        return {"tensorflow": tf.__version__, "keras": keras.__version__}

    def devices(self) -> list[str]:
        return ["cpu", *(f"cuda{index}" for index in range(len(self._gpus)))]

    def _details(self, device: str) -> Any:
        gpu = self._gpus[int(device.removeprefix("cuda"))]
        return tf.config.experimental.get_device_details(gpu)

    def device_name(self, device: str) -> str | None:
        return None if device == "cpu" else str(self._details(device)["device_name"])

    def lacks(self, device: str, precision: str) -> str | None:
        return lacking(
            device, precision, lambda: self._details(device).get("compute_capability", (0, 0))[0]
        )

    def threads(self) -> int:
        chosen: int = tf.config.threading.get_intra_op_parallelism_threads()
        return chosen or int(os.environ.get("TF_NUM_INTRAOP_THREADS", 0)) or usable_cores()

    def classify(self, error: BaseException) -> Literal["memory", "dtype"] | None:
        if isinstance(error, tf.errors.ResourceExhaustedError):
            return "memory"
        if isinstance(error, tf.errors.OpError) and any(text in str(error) for text in _NO_KERNEL):
            return "dtype"
        return None

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, tf.Tensor | tf.Variable | tf.IndexedSlices | keras.Variable)

    def copy(self, tensor: Any) -> Any:
        return tensor  # Tensors are immutable.

    def is_module(self, value: object) -> bool:
        return isinstance(value, keras.Layer | keras.Variable | tf.Module | tf.Variable)

    def modules(self, found: Mapping[str, Any]) -> Modules:
        return KerasModules(found)

    def is_lazy(self, module: Any) -> bool:
        return isinstance(module, keras.Layer) and not all(
            layer.built for layer in module._flatten_layers()
        )

    def in_mode(self, fn: Callable[..., Any], training: bool) -> Callable[..., Any]:
        return partial(fn, training=training) if isinstance(fn, keras.Layer) else fn

    def autocast(self, fn: Callable[..., Any], device: str) -> Callable[..., Any]:
        return fn  # It is a policy of each Keras layer.

    def timer(self, device: str) -> Timer:
        # TensorFlow does not expose its CUDA stream, so there is nothing to record events on.
        return HostTimer(
            state.wait_for_host if device == "cpu" else tf.test.experimental.sync_devices
        )

    def device_memory(self, device: str, run: Callable[[], object]) -> int:
        name = device.replace("cuda", "GPU:")
        tf.test.experimental.sync_devices()
        tf.config.experimental.reset_memory_stats(name)
        before = tf.config.experimental.get_memory_info(name)["current"]
        run()
        tf.test.experimental.sync_devices()
        return int(tf.config.experimental.get_memory_info(name)["peak"] - before)

    def decoder(self, model: Any) -> Decoder | None:
        if not caching.is_decoder(model):
            return None
        return caching.ZooDecoder(self, model, zoo_decoding.runner, zoo_decoding.buffer)

    def build(self, layer: Any, shapes: Sequence[Shape]) -> Built:
        if isinstance(layer, Network):
            return networks.build(layer, shapes[0])
        return layers.build(layer, layer.weights(), len(shapes[0]))

    def sample_shape(self, model: Any) -> Shape | None:
        shape = getattr(model, "input_shape", None)
        return shape[1:] if isinstance(shape, tuple) and None not in shape[1:] else None
