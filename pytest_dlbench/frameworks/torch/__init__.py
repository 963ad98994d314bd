"""The PyTorch adapter."""

import re
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal

import torch

from pytest_dlbench.adapter import (
    Built,
    Modules,
    Shape,
    SupportsAutograd,
    SupportsAutotuners,
    SupportsCompiling,
    SupportsEagerDraws,
    SupportsFlopCounting,
    SupportsKernelTiming,
    SupportsLargeWeights,
    SupportsMemory,
    SupportsMemoryGuards,
    SupportsModelLibraries,
    SupportsNarrowParts,
    SupportsOperatorControl,
    SupportsPytrees,
    SupportsStockModels,
    SupportsTracing,
    SupportsTraining,
    SupportsTransfers,
    SupportsZoo,
    Timer,
    lacking,
)
from pytest_dlbench.decoding import Decoder, SupportsDecoding
from pytest_dlbench.frameworks.host_timer import HostTimer
from pytest_dlbench.frameworks.torch import (
    autograd,
    autotuners,
    causal_lm,
    cuda,
    large_tensors,
    large_weights,
    layers,
    libraries,
    memory_watch,
    narrowing,
    near_ties,
    networks,
    optimizers,
    profiler,
    profiling,
    pytrees,
    rounding,
    state,
    stock,
    stopped_gradients,
    tensors,
    training,
    widening,
    zoo_decoding,
)
from pytest_dlbench.frameworks.torch.modules import TorchModules
from pytest_dlbench.profiling import SupportsLayerNames, SupportsProfiling
from pytest_dlbench.zoo import Network, caching

# torch has no exception class for either of these. The runtime, Triton and each of NVIDIA's
# libraries allocate past torch's allocator, and have their own words for a full card.
_OUT_OF_MEMORY = re.compile(
    r"can't allocate memory|bad_alloc|CUDA[^\n]*: out of memory|CU\w+_ALLOC(ATION)?_FAILED"
)
_NO_KERNEL = re.compile(
    r"(not implemented for '|Unsupported dtype )(Half|BFloat16)|not create a primitive"
)


class TorchAdapter(
    SupportsAutograd,
    SupportsCompiling,
    SupportsEagerDraws,
    SupportsLargeWeights,
    SupportsMemoryGuards,
    SupportsOperatorControl,
    SupportsAutotuners,
    SupportsTraining,
    SupportsNarrowParts,
    SupportsPytrees,
    SupportsTracing,
    SupportsMemory,
    SupportsZoo,
    SupportsFlopCounting,
    SupportsStockModels,
    SupportsModelLibraries,
    SupportsKernelTiming,
    SupportsTransfers,
    SupportsDecoding,
    SupportsProfiling,
    SupportsLayerNames,
):
    """PyTorch, on CPUs and CUDA devices."""

    name = "torch"
    modes: tuple[str, ...] = ("eager", "compile")
    usual_mode = "eager"
    other_packages = ("functorch", "torchgen", "triton", "sympy", "optree")
    has_strides = True
    flags_gradients = True

    arrays = torch
    has_mutable_tensors = True

    copy_into = staticmethod(tensors.copy_into)
    random = staticmethod(large_tensors.random)
    cast = staticmethod(large_tensors.cast)
    detached = staticmethod(large_tensors.detached)
    assemble = staticmethod(large_tensors.assemble)
    restrided = staticmethod(large_tensors.restrided)
    mostly_zeros = staticmethod(large_tensors.mostly_zeros)
    source_of = staticmethod(large_weights.source_of)
    read_weight = staticmethod(large_weights.read)
    load_weight = staticmethod(large_weights.load)
    widening = staticmethod(widening.widening)
    divert_gradients = staticmethod(large_weights.divert_gradients)
    native_device = staticmethod(tensors.native_device)
    native_dtype = staticmethod(tensors.native_dtype)
    describe = staticmethod(tensors.describe)
    tensor = staticmethod(tensors.create)
    refill = staticmethod(tensors.refill)
    copy = staticmethod(tensors.copy)
    as_real = staticmethod(tensors.as_real)
    to_numpy = staticmethod(tensors.to_numpy)
    open_pytree = staticmethod(pytrees.open_pytree)
    configured = staticmethod(state.configured)
    exploring = staticmethod(state.exploring)
    seed = staticmethod(state.seed)
    random_state = staticmethod(state.random_state)
    with_eager_draws = staticmethod(state.with_eager_draws)
    kernel_timer = staticmethod(cuda.KernelTimer)
    wait = staticmethod(cuda.wait)
    empty_cache = staticmethod(cuda.empty_cache)
    copier = staticmethod(cuda.copier)
    device_memory = staticmethod(cuda.peak_memory)
    watch_memory = staticmethod(memory_watch.TorchMemoryWatch)
    autotuners = staticmethod(autotuners.TritonAutotuners)
    stopped_gradients = staticmethod(stopped_gradients.TorchStoppedGradients)
    narrow_draws = staticmethod(rounding.NarrowDraws)
    exact_operators = staticmethod(rounding.ExactOperators)
    rounded_operators = staticmethod(rounding.RoundedOperators)
    record = staticmethod(autograd.TorchTape)
    tap = staticmethod(autograd.tap)
    near_ties = staticmethod(near_ties.TorchNearTies)
    converted = staticmethod(narrowing.converted)
    narrowed = staticmethod(narrowing.narrowed)
    with_narrow_parts = staticmethod(narrowing.with_narrow_parts)
    autocast = staticmethod(training.autocast)
    compiled = staticmethod(training.compiled)
    release = staticmethod(training.release)
    loss = staticmethod(training.loss)
    trainer = staticmethod(training.trainer)
    parameter = staticmethod(optimizers.parameter)
    optimizer = staticmethod(optimizers.optimizer)
    epsilon_at = staticmethod(optimizers.epsilon_at)
    products = staticmethod(profiling.products)
    trace = staticmethod(profiling.trace)
    layer_names = staticmethod(profiler.layer_names)
    profiler = staticmethod(profiler.profiler)
    stock_models = staticmethod(stock.names)
    stock_model = staticmethod(stock.build)
    architecture = staticmethod(libraries.architecture)

    def versions(self) -> dict[str, str]:
        versions = {"torch": str(torch.__version__)}
        if torch.version.cuda:
            versions["cuda"] = torch.version.cuda
        return versions

    def devices(self) -> list[str]:
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        return ["cpu", *(f"cuda{index}" for index in range(count))]

    def device_name(self, device: str) -> str | None:
        return None if device == "cpu" else torch.cuda.get_device_name(self.native_device(device))

    def lacks(self, device: str, precision: str) -> str | None:
        return lacking(
            device,
            precision,
            lambda: torch.cuda.get_device_capability(self.native_device(device))[0],
        )

    def threads(self) -> int:
        return torch.get_num_threads()

    def classify(self, error: BaseException) -> Literal["memory", "dtype"] | None:
        if not isinstance(error, RuntimeError):
            return None
        if isinstance(error, torch.OutOfMemoryError) or _OUT_OF_MEMORY.search(str(error)):
            return "memory"
        return "dtype" if _NO_KERNEL.search(str(error)) else None

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, torch.Tensor)

    def is_module(self, value: object) -> bool:
        if isinstance(value, torch.Tensor):
            return value.requires_grad and value.is_leaf
        return isinstance(value, torch.nn.Module)

    def modules(self, found: Mapping[str, Any]) -> Modules:
        return TorchModules(found)

    def is_lazy(self, module: Any) -> bool:
        parameters = module.parameters() if isinstance(module, torch.nn.Module) else ()
        return any(map(torch.nn.parameter.is_lazy, parameters))

    def no_gradients(self) -> AbstractContextManager[Any]:
        return torch.no_grad()

    def timer(self, device: str) -> Timer:
        return HostTimer() if device == "cpu" else cuda.EventTimer(device)

    def build(self, layer: Any, shapes: Sequence[Shape]) -> Built:
        if isinstance(layer, Network):
            return Built(networks.build(layer))
        return layers.build(layer, layer.weights())

    def decoder(self, model: Any) -> Decoder | None:
        if caching.is_decoder(model):
            return caching.ZooDecoder(self, model, zoo_decoding.runner)
        return causal_lm.decoder(model)
