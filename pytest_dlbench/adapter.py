"""What a framework provides so that its code can be checked and timed.

Every adapter is an `Adapter`, which covers devices and tensors. Each `Supports...` protocol is a
capability that it may add. The core asks for one with `supports` or `require`.

Dtypes are named "fp64", "fp32", "fp16", "bf16", "bool" or as NumPy names its integers.
Devices are named as in test ids: "cpu", "cuda0".
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal, Protocol, TypeGuard, TypeVar, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from pytest_dlbench.errors import CannotRun
from pytest_dlbench.inputs import Dim
from pytest_dlbench.optimizers import Recipe, Update
from pytest_dlbench.settings import Cell

Array = NDArray[Any]
Tensor = Any
Shape = tuple[int, ...]
FLOATS = ("fp64", "fp32", "fp16", "bf16")
# What unwritten integers hold. These fit every dtype, and as an index a far larger one would crash.
INTEGER_FILLERS = range(101, 124)


@dataclass(frozen=True)
class TensorInfo:
    """`strides` counts elements and is None for a contiguous tensor."""

    shape: tuple[int, ...]
    dtype: str
    device: str
    nbytes: int
    strides: tuple[int, ...] | None
    wants_gradient: bool


@dataclass(frozen=True)
class Pytree:
    """One level of a container that a framework knows how to take apart.

    Attributes:
        children: By the step that leads to each, such as "[0]" or ".weight".
        rebuild: Makes a new container around other children. For a NumPy reference they are arrays.
        trainable: Its floating-point tensors are weights, although they do not say so themselves.
    """

    children: Mapping[str, Any]
    rebuild: Callable[[Sequence[Any]], Any]
    trainable: bool = False


class Variable(Protocol):
    """A parameter or buffer that belongs to the user's code, which dlbench has borrowed."""

    @property
    def key(self) -> int:
        """Equal for the same variable, borrowed twice."""

    @property
    def trainable(self) -> bool: ...

    @property
    def tensor(self) -> Tensor:
        """The variable as it is now, to read or to differentiate."""

    def load(self, array: Array, dtype: str, device: str) -> None:
        """Make the user's code see these values. A dtype always gets the same buffer."""

    def restore(self) -> None:
        """Hand it back as it was found."""


@runtime_checkable
class FreezableVariable(Variable, Protocol):
    """A variable of a framework that tells a backward pass which gradients are needed."""

    def freeze(self) -> None:
        """Make it need no gradient, until it is next loaded or restored."""


@runtime_checkable
class ConstrainedVariable(Variable, Protocol):
    """A variable of a framework whose weights may have constraints, as Keras's may."""

    @property
    def constraint(self) -> Callable[[Tensor], Tensor] | None:
        """A function that its tensor goes through after each update."""


def is_fixed(variable: Variable) -> bool:
    """Whether the check leaves its values to it, and neither varies nor compares them.

    That is so for a stream of random keys, and for a weight that would round any other values.
    """
    return bool(getattr(variable, "is_fixed", False))


def constraint_of(variable: Variable) -> Callable[[Tensor], Tensor] | None:
    return variable.constraint if isinstance(variable, ConstrainedVariable) else None


@dataclass(frozen=True, eq=False)
class WeightValues:
    """A large weight's values, as they can be made from the user's own tensor.

    They are those of `source`, rounded to the dtype `rounding`, plus the product of the two
    matrices in `shift`. That product has the weight's elements in their order.
    """

    source: Tensor
    rounding: str | None = None
    shift: tuple[Array, Array] | None = None


@dataclass(frozen=True, eq=False)
class Part:
    """A layer or a block of a model.

    Attributes:
        variables: The keys of those that it holds itself.
        input_step: That of its `PackedWeight`, if it quantises its input.
        is_stock: Its code is an installed model library's, unmodified.
    """

    name: str
    kind: str
    variables: frozenset[int]
    input_step: float = 0.0
    is_stock: bool = False


# Given a part, whether it is being entered, and its arguments or result. Returns their stand-in.
PartHook = Callable[[Part, bool, Any], Any]


class Modules(Protocol):
    """The modules or layers that a callable runs, which dlbench has borrowed."""

    @property
    def variables(self) -> Mapping[str, Variable]: ...

    @property
    def has_modes(self) -> bool:
        """Whether training and evaluation may compute different things."""

    @property
    def parts(self) -> Sequence[Part]: ...

    def prepare(self, dtype: str, training: bool, seed: int) -> None:
        """Set the dtype to compute in, or "autocast", the mode, and any random state."""

    def watched(self, watch: PartHook, dtype: str) -> AbstractContextManager[None]:
        """Run part by part, with nothing compiled across parts, and call `watch` around each."""

    def restore(self) -> None: ...


class ModulesWithAddedLoss(Modules, Protocol):
    """Layers that add terms of their own to the training loss, as Keras's regularizers do."""

    def with_added_loss(self, loss: Tensor | None) -> Tensor | None:
        """After a call, `loss` plus their terms. None stands for no loss."""

    def weight_penalty(self) -> Tensor | None:
        """The part of their terms that depends on the weights alone."""

    def stops_gradients(self, run: Callable[[], object]) -> bool:
        """Whether `run` stops a gradient on purpose anywhere."""


def adds_loss(modules: Modules) -> TypeGuard[ModulesWithAddedLoss]:
    # A timed training step asks this, and `isinstance` with a protocol takes microseconds.
    return hasattr(modules, "with_added_loss")


class ModulesWithConstants(Modules, Protocol):
    """Layers whose definition stops a gradient, as spectral norm's does."""

    def constants_held(self, run: Callable[[], object]) -> AbstractContextManager[None]:
        """In here, what they treat as constant stays as it was in `run`."""


def has_constants(modules: Modules) -> TypeGuard[ModulesWithConstants]:
    return hasattr(modules, "constants_held")


class ModulesLentByCall(Modules, Protocol):
    """Modules that have the borrowed variables' values only during a call."""

    def lent_to(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """`fn`, with the modules set up around each of its calls."""


def is_lent_by_call(modules: Modules) -> TypeGuard[ModulesLentByCall]:
    return hasattr(modules, "lent_to")


class Tape(Protocol):
    """A record of one forward pass."""

    outputs: dict[str, Any]
    tracked: set[str]  # The outputs from which a gradient can flow back.

    def gradients(self, upstream: Mapping[str, Tensor]) -> Sequence[Tensor | None]:
        """Run the backward pass, once. A source that it did not reach gets None, or zeros."""

    def leaves(self) -> Sequence[Any]:
        """Every trainable variable that the pass used, to be given to `Adapter.modules`."""


class Timer(Protocol):
    @property
    def name(self) -> str: ...

    def __call__(self, run: Callable[[], object]) -> float:
        """Seconds from an idle device until all the work that `run` started is done."""


def hid_the_host(timer: Timer) -> bool:
    """Whether its last time was the device's alone, which no delay on the host can change."""
    return bool(getattr(timer, "hid_the_host", False))


@dataclass(frozen=True)
class Built:
    """A layer or network of the zoo as a framework's own module or function.

    Attributes:
        weights: Takes a layer's variables, by their native names, to the zoo's names and layout.
        channels_last: Whether images go in and come out as NHWC instead of NCHW.
    """

    fn: Callable[..., Any]
    weights: Callable[[Mapping[str, Array]], Mapping[str, Array]] = lambda variables: variables
    channels_last: bool = False


@dataclass(frozen=True)
class Stepper:
    """Something that updates weights.

    Attributes:
        reset: Makes the optimizer as new, with no compiling again. It leaves the weights alone.
        state: The optimizer's own tensors.
    """

    step: Callable[..., Any]
    reset: Callable[[], None]
    state: Callable[[], Sequence[Tensor]]


@dataclass(frozen=True)
class ModelFile:
    """A model that was read from a file, with its arguments and a NumPy reference for it."""

    fn: Callable[..., Any]
    inputs: Sequence[Any]
    reference: Callable[..., Any]
    parameters: int
    output_dtype: str | None = None


# Which of the runtime's values inside a graph its reference goes on from: none, those where
# rounding can change a decision, or every operator's.
Following = Literal["nothing", "decisions", "operators"]


@dataclass(frozen=True)
class GraphStep:
    """A value inside a graph, as the runtime and the reference compute it.

    Attributes:
        is_quantised: Whether it was rounded to whole numbers, which may rightly differ by one.
        perturbed: Gives `truth` again, with the operator's inputs moved by one rounding.
    """

    name: str
    got: Array
    truth: Array
    is_quantised: bool
    perturbed: Callable[[], Array]


class GraphReference(ABC):
    """A file's reference that can also look inside the graph.

    Attributes:
        description: What it is, in words.
        precision: The coarsest that it has seen the graph compute in.
        advice: How the user can give the graph other inputs.
        notes: What limits the check, in words.
    """

    description: str
    precision: str
    advice: str
    notes: list[str]

    @abstractmethod
    def __call__(
        self,
        *inputs: Any,
        got: Mapping[str, Array] | None = None,
        following: Following = "nothing",
        compare: Callable[[GraphStep], None] = lambda step: None,
    ) -> Any:
        """The right outputs. Raises `DlbenchError` with the cause if it cannot give them.

        Args:
            got: The outputs to be checked, by name. Only random draws are taken from them.
            compare: Is given each value that is followed, and raises if it is wrong.
        """


@dataclass(frozen=True)
class Architecture:
    """A library's model that has yet to be built.

    Attributes:
        build: Given whether the size is the quick one, and perhaps the shape of one sample, returns
            the model with random weights and then its arguments.
        parameters: Their number, if it is known beforehand.
        may_decode: False if it is known to be no causal language model.
    """

    build: Callable[[bool, Shape | None], tuple[Any, ...]]
    parameters: int | None
    may_decode: bool = False


@dataclass(frozen=True)
class Guarding:
    """What is done to the memory of one call. Where it is not poisoned, it holds zeros.

    Attributes:
        around_arguments, around_allocations: Which tensors get guard zones.
        sees_allocations: Whether the call's allocations are intercepted at all.
        poisons_unwritten, poisons_zones: Where NaN goes, or one of the `INTEGER_FILLERS`.
    """

    around_arguments: bool = True
    sees_allocations: bool = True
    around_allocations: bool = True
    poisons_unwritten: bool = True
    poisons_zones: bool = True


@dataclass(frozen=True)
class Overrun:
    """Elements that a call wrote outside a tensor. `storage` is the tensor's `storage_key`."""

    storage: int
    shape: Shape
    elements: int
    is_past_end: bool


class OperatorCall(Protocol):
    """A call of an operator that the user has registered with the framework."""

    @property
    def name(self) -> str: ...

    @property
    def signature(self) -> Hashable:
        """Equal for calls that differ only in their tensors' values."""

    def violation(self) -> str | None:
        """Repeat the call, and say how it contradicts the operator's registration, if it does."""


class MemoryWatch(Protocol):
    """Guards the memory of one forward and backward pass."""

    @property
    def operator_calls(self) -> Sequence[OperatorCall]: ...

    def surround(self, tensor: Tensor, until_closed: bool) -> None:
        """Put guard zones around this very tensor. That gives it another address."""

    def allocating(self) -> AbstractContextManager[None]:
        """Around the user's code. Nothing compiles in it."""

    def overrun(self) -> Overrun | None:
        """The first tensor so far whose guard zones were written."""

    def storage_key(self, tensor: Tensor) -> int | None:
        """Equal for tensors that share their memory. None if there is no memory to tell by."""

    def close(self) -> None: ...


@dataclass(frozen=True)
class Configuration:
    """One of the ways in which an autotuner may launch a kernel. `tuner` tells namesakes apart."""

    kernel: str
    settings: str
    tuner: int


class Autotuners(Protocol):
    """The autotuners that one kernel launches. `launched` collects what they ran it with."""

    launched: list[Configuration]

    def configurations(self) -> Sequence[Configuration]:
        """All those of the autotuners that the kernel has launched so far."""

    def held(self, is_kernel: bool, forced: Configuration | None) -> AbstractContextManager[None]:
        """In here no autotuner tunes or remembers. `forced` is used unless it is ruled out."""


class NearTies(Protocol):
    """The choices that one pass made among scores, as a mixture's router makes them."""

    @property
    def has_ranked(self) -> bool:
        """Whether a pass has made any such choice while `repeating`."""

    def recording(self) -> AbstractContextManager[Any]: ...

    def repeating(self) -> AbstractContextManager[Any]:
        """In here, one pass makes the recorded choices wherever they are as good as its own."""


class StoppedGradients(Protocol):
    """The values of one pass through which stock code sends no gradient, on purpose."""

    @property
    def found(self) -> bool: ...

    def recording(self) -> AbstractContextManager[None]: ...

    def holding(self) -> AbstractContextManager[None]:
        """In here, one pass gets the recorded values in the place of those that it computes."""


def lacking(device: str, precision: str, capability: Callable[[], float]) -> str | None:
    """`Adapter.lacks`, for a CPU or an NVIDIA card of that compute capability."""
    if device == "cpu":
        return "tf32 exists on NVIDIA GPUs only" if precision == "tf32" else None
    if precision in ("tf32", "bf16", "autocast") and capability() < 8:
        return f"{precision} needs compute capability 8.0, and {device} is older"
    return None


class Adapter(Protocol):
    """One framework's devices and tensors. Its entry-point group is `dlbench.frameworks`.

    The methods that have a body are right for a framework with nothing to do there.

    Attributes:
        modes: The ways in which it can run code. The zoo's models run in `usual_mode` unless told.
        channels_last: Whether its users' models take images as NHWC.
        compiles_each_shape: If so, the check draws fewer shapes, which each cover more.
        seeds_cheaply: If not, only code that was seen to draw random numbers is seeded.
        other_packages: Those that hold the framework's own code, beside the one of its name.
    """

    name: str
    modes: tuple[str, ...] = ()
    usual_mode: str | None = None
    channels_last: bool = False
    has_strides: bool = False
    compiles_each_shape: bool = False
    seeds_cheaply: bool = True
    other_packages: tuple[str, ...] = ()

    def __hash__(self) -> int:
        """By identity. What is measured once for a framework is cached under its adapter."""
        return id(self)

    def versions(self) -> dict[str, str]: ...

    def devices(self) -> list[str]: ...

    def device_name(self, device: str) -> str | None:
        """An accelerator's model, or None for the CPU."""
        return None

    def lacks(self, device: str, precision: str) -> str | None:
        """Why the device does not have this precision, or None if it does."""
        return None

    def native_device(self, device: str) -> Any: ...

    def native_dtype(self, dtype: str) -> Any: ...

    def configured(self, cell: Cell, threads: int | None) -> AbstractContextManager[None]:
        """Set the device, TF32 and threads. On exit, restore them and the random state."""

    def exploring(self, dtype: str, may_compile: bool = False) -> AbstractContextManager[None]:
        """Around calls that are never timed: they must not change the code that is."""
        return nullcontext()

    def compiling_quickly(self) -> AbstractContextManager[None]:
        """Around calls on small tensors, which are not worth optimizing and are never timed."""
        return nullcontext()

    def no_gradients(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def threads(self) -> int: ...

    def seed(self, seed: int) -> None:
        return None

    def release(self) -> None:
        """Let go of what was compiled or cached for a model that is done with."""
        return

    def empty_cache(self) -> None:
        """Give the GPU back the memory that the framework has kept for later tensors."""
        return

    def wait(self, device: str) -> None:
        """Return once every stream is idle, if reading a tensor does not see to that."""
        return

    def timer(self, device: str) -> Timer: ...

    def classify(self, error: BaseException) -> Literal["memory", "dtype"] | None:
        """Recognise the framework's errors for exhausted memory and for a kernel that it lacks."""
        return None

    def is_tensor(self, value: object) -> bool: ...

    def describe(self, tensor: Tensor) -> TensorInfo: ...

    def tensor(
        self, array: Array, dtype: str, device: str, strides: tuple[int, ...] | None = None
    ) -> Tensor:
        """A new tensor. Its storage is never smaller than a contiguous tensor's would be."""

    def refill(self, tensor: Tensor, array: Array) -> Tensor:
        """Put new values in the same buffer, or in a new one if tensors are immutable."""

    def copy(self, tensor: Tensor) -> Tensor:
        """A differentiable copy with the same strides, which the callee may overwrite."""

    def as_real(self, tensor: Tensor) -> Tensor:
        """A dense tensor of reals, differentiably: complex numbers become pairs."""
        return tensor

    def to_numpy(self, tensor: Tensor) -> Array:
        """A dense copy. Half precisions come back as float32."""

    def is_module(self, value: object) -> bool:
        """Whether `value` is a module, a layer or a trainable variable."""
        return False

    def is_pytree_module(self, value: object) -> bool:
        """Whether it is a module that is a pytree too. As an argument it is only a pytree."""
        return False

    def is_lazy(self, module: Any) -> bool:
        """Whether a module has yet to create its weights, on its first call."""
        return False

    def in_mode(self, fn: Callable[..., Any], training: bool) -> Callable[..., Any]:
        """`fn`, told the mode if this framework passes it as an argument."""
        return fn

    def sample_shape(self, model: Any) -> Shape | None:
        """The shape of one sample, if a model states it."""
        return None


class SupportsAutograd(Adapter, Protocol):
    """Gradients, and modules that can be run part by part in float64.

    Without it a framework runs whole graphs, forward only, and needs a NumPy reference. An adapter
    whose tensors can ask for a gradient also sets `flags_gradients`.
    """

    def modules(self, found: Mapping[str, Any]) -> Modules:
        """Borrow what `is_module` accepted. The keys prefix the variables' names."""

    def record(
        self,
        run: Callable[[Sequence[Tensor]], dict[str, Any]],
        sources: Sequence[Tensor],
        nested: bool = False,
    ) -> Tape:
        """Record `run(sources)`. With `nested`, the backward pass is differentiable in turn."""

    def tap(
        self,
        tensor: Tensor,
        on_value: Callable[[Tensor], Tensor],
        on_gradient: Callable[[Tensor], Tensor],
    ) -> Tensor:
        """What `on_value` makes of `tensor`. Its gradient goes back through `on_gradient`."""


class SupportsNarrowParts(Adapter, Protocol):
    """A part's own code can run in a narrower dtype, while the model around it is in float64."""

    def converted(self, tensor: Tensor, dtype: str) -> Tensor:
        """A differentiable cast."""

    def narrowed(
        self, modules: Modules, part: Part, dtype: str, on_read: Callable[[int], None]
    ) -> AbstractContextManager[None]:
        """Around that code, which then reads its variables `converted`. `on_read` gets their keys.

        A part that is not among the modules' stands for the code that calls them.
        """

    def with_narrow_parts(self) -> AbstractContextManager[None]:
        """Around such a model's forward and backward pass."""
        return nullcontext()


class SupportsLargeTensors(Adapter, Protocol):
    """Tensors that the check can draw, widen and compare where they are, and never copy to NumPy.

    Its tensors take slices, arithmetic and comparisons as NumPy's arrays do.

    Attributes:
        arrays: A namespace with NumPy's `abs`, `amax`, `amin`, `clip`, `concatenate`,
            `count_nonzero`, `max`, `reshape`, `tile`, `vdot` and `zeros_like`.
    """

    arrays: Any
    has_mutable_tensors: bool = False

    def in_float64(self) -> AbstractContextManager[None]:
        """Around the check's own arithmetic, for a framework that has float64 only on request."""
        return nullcontext()

    def random(
        self, kind: Literal["normal", "uniform"], count: int, seed: int, device: str
    ) -> Tensor:
        """A flat tensor in fp32. No generator that the user's code draws from is touched."""

    def cast(self, tensor: Tensor, dtype: str) -> Tensor:
        """A dense and contiguous copy, with no gradient."""

    def detached(self, tensor: Tensor) -> Tensor:
        """The same values as a dense tensor with no gradient. It need not be a copy."""

    def assemble(self, pieces: Iterable[Tensor], shape: Shape, dtype: str, device: str) -> Tensor:
        """One tensor from its flat pieces, in order."""
        whole = self.arrays.concatenate([self.cast(piece, dtype) for piece in pieces])
        return self.arrays.reshape(whole, shape)

    def copy_into(self, target: Tensor, source: Tensor) -> Tensor:
        """`target` with the values of `source`, or `source` itself if tensors are immutable."""
        return source

    def restrided(self, tensor: Tensor, strides: tuple[int, ...]) -> Tensor:
        """A copy with these strides. Only an adapter that `has_strides` is asked."""
        return tensor

    def mostly_zeros(
        self, shape: Shape, index: tuple[Array, ...], values: Array, dtype: str, device: str
    ) -> Tensor:
        """Zeros, but for `values` at the `index` that `numpy.ix_` has made."""
        array = np.zeros(shape, values.dtype)
        array[index] = values
        return self.tensor(array, dtype, device)


class SupportsLargeWeights(SupportsLargeTensors, Protocol):
    """Models that can be checked with no copy of all their weights in NumPy or in float64."""

    def source_of(self, variable: Variable) -> Tensor | None:
        """A plain weight's own tensor, which stays as it is while the variable is borrowed."""

    def read_weight(self, values: WeightValues) -> Array:
        """It need not be a copy, and must not be written."""

    def load_weight(
        self, variable: Variable, values: WeightValues, dtype: str, device: str
    ) -> None:
        """As `Variable.load`, but the variable keeps a buffer for one dtype at a time."""

    def widening(
        self, weights: Sequence[tuple[Variable, WeightValues]], device: str
    ) -> AbstractContextManager[None]:
        """In here these are in float64, and take memory only while an operator reads them."""

    def divert_gradients(
        self, tape: Tape, sinks: Sequence[tuple[Tensor, Callable[[Tensor], None]]]
    ) -> None:
        """Each term of these sources' gradients will go to their sink, and not be kept."""


class SupportsMemoryGuards(Adapter, Protocol):
    """Kernels get raw memory, and the framework can be made to hand them some that shows misuse."""

    def watch_memory(self, guarding: Guarding, is_timed_shape: bool) -> MemoryWatch: ...


class SupportsOperatorControl(Adapter, Protocol):
    """The framework's own operators can be told from a user's code, and made to run differently."""

    def near_ties(self, tolerance: float) -> NearTies:
        """Scores count as tied if they differ by no more than this share of the best."""

    def stopped_gradients(self) -> StoppedGradients: ...

    def narrow_draws(self, dtype: str) -> AbstractContextManager[Any]:
        """In here float64 gets the random numbers that `dtype` would."""

    def exact_operators(self) -> AbstractContextManager[Any]:
        """In here each computes in float64, and rounds once to the dtype that it returns."""

    def rounded_operators(self, dtype: str) -> AbstractContextManager[Any]:
        """In here the float64 results of each are rounded to `dtype`."""


class SupportsAutotuners(Adapter, Protocol):
    """Kernels may choose among configurations by timing them."""

    def autotuners(self) -> Autotuners: ...


class SupportsCompiling(Adapter, Protocol):
    """Code that is compiled on request. Without it, code runs as it was given in every mode."""

    def compiled(
        self, fn: Callable[..., Any], mode: str, variables: Sequence[Tensor]
    ) -> Callable[..., Any]:
        """`fn` in one of `modes`. It compiles on its first call."""


class SupportsEagerDraws(Adapter, Protocol):
    """Its compiler draws other random numbers than eager code does, unless it is asked not to."""

    def with_eager_draws(self) -> AbstractContextManager[None]:
        """In here code is compiled again, so as to draw them. What was compiled before is kept."""

    def random_state(self) -> Hashable:
        """Equal after two calls that were seeded alike, if they have drawn as much."""


class SupportsTraining(Adapter, Protocol):
    """Mixed precision, training steps and optimizers."""

    def autocast(self, fn: Callable[..., Any], device: str) -> Callable[..., Any]:
        """`fn` in the framework's mixed precision: fp32 weights, and products in bf16."""

    def loss(self, output: Tensor, labels: Tensor | None) -> Tensor:
        """The mean cross entropy over the last axis, or with no labels the mean square."""

    def trainer(
        self,
        fn: Callable[..., Any],
        loss: Callable[[Any, Any], Tensor],
        trainable: Sequence[Tensor],
        state: Sequence[Tensor],
        recipe: Recipe,
        mode: str,
    ) -> Stepper:
        """Its step takes labels and then `fn`'s arguments, and returns `loss(result, labels)`.

        Where variables have constraints, it also gets `constraints=`, with one or None for each.
        """

    def parameter(self, array: Array, dtype: str, device: str) -> Tensor:
        """A new trainable variable."""

    def optimizer(self, how: Any, weights: Sequence[Tensor], mode: str) -> Stepper:
        """From a rule, or from what makes a user's own. Its step takes a list of gradients."""

    def epsilon_at(self, rule: Update) -> str:
        """Where the framework's own optimizer for this rule adds epsilon."""


class SupportsPytrees(Adapter, Protocol):
    """Containers of the framework's own."""

    def open_pytree(self, value: Any) -> Pytree | None:
        """None for a value that the framework does not know how to take apart."""


class SupportsTracing(Adapter, Protocol):
    """Profiles, for `--dl-trace`."""

    def trace(self, run: Callable[[], object], path: Path) -> Path:
        """Save the framework's own profile of `run` at about `path`, and say where."""


class SupportsFlopCounting(Adapter, Protocol):
    """Counts the work of a user's model."""

    def products(self, run: Callable[[], object]) -> list[int] | None:
        """The FLOPs of each matrix product and convolution in `run`, if they can be counted."""


class SupportsMemory(Adapter, Protocol):
    """A call's memory can be seen. A framework with a pool that it never gives back lacks this."""

    def device_memory(self, device: str, run: Callable[[], object]) -> int | None:
        """The most bytes that `run` adds on an accelerator, if the framework can tell."""


class SupportsKernelTiming(Adapter, Protocol):
    """The framework exposes its stream, so a device's work can be timed without its launches."""

    def kernel_timer(self, device: str, cache: str) -> Timer:
        """`cache` is "cold", "warm" or "graph"."""


class SupportsTransfers(Adapter, Protocol):
    """Copies into a buffer that is given."""

    def copier(
        self, size: int, source: str, target: str
    ) -> tuple[Tensor, Tensor, Callable[[], object]]:
        """Two buffers of `size` bytes on those devices, and a call that copies one to the other."""


class SupportsZoo(Adapter, Protocol):
    """Builds the zoo's layers and networks."""

    def build(self, layer: Any, shapes: Sequence[Shape]) -> Built:
        """Build a layer or network of the zoo with the zoo's weights. `shapes` are the inputs'."""


class SupportsStockModels(Adapter, Protocol):
    """The framework's own collection of models."""

    def stock_models(self) -> Collection[str]: ...

    def stock_model(self, name: str, quick: bool) -> tuple[Callable[..., Any], Shape]:
        """One of `stock_models` with random weights, and the shape of a sample that it takes."""


class SupportsModelLibraries(Adapter, Protocol):
    """Libraries of models that are built on the framework."""

    def architecture(self, library: str, name: str, folder: Path) -> Architecture:
        """As in `--dl-model library:name`. A name that is a path starts at `folder`."""


class SupportsModelFiles(Adapter, Protocol):
    """Runs a model that was saved as a file."""

    def open_model(self, path: Path, batch: Dim, sample: Shape | None) -> ModelFile:
        """`sample` is the shape of one sample, for a file that leaves it open."""


Capable = TypeVar("Capable", bound=Adapter)

_WHAT_IS_LACKING: dict[type, str] = {
    SupportsAutograd: "runs inference only",
    SupportsTraining: "runs inference only",
    SupportsLargeTensors: "cannot check tensors on their device",
    SupportsLargeWeights: "cannot check a model without copying its weights",
    SupportsNarrowParts: "cannot run a part in another dtype than its model",
    SupportsMemoryGuards: "cannot guard its memory",
    SupportsOperatorControl: "does not show its operators",
    SupportsAutotuners: "has no autotuners",
    SupportsCompiling: "cannot compile",
    SupportsEagerDraws: "cannot make compiled code draw what eager code does",
    SupportsPytrees: "has no containers of its own",
    SupportsFlopCounting: "cannot count FLOPs",
    SupportsMemory: "does not show its memory",
    SupportsTracing: "has no profiler",
    SupportsKernelTiming: "does not expose its stream, so its cache is always warm",
    SupportsTransfers: "cannot copy into a buffer that is given",
    SupportsZoo: "cannot build the zoo's layers",
    SupportsStockModels: "has no collection of models",
    SupportsModelLibraries: "has no libraries of models",
    SupportsModelFiles: "cannot open a model's file",
}


def supports(adapter: Adapter, capability: type[Capable]) -> TypeGuard[Capable]:
    """Whether it has the capability's methods, by inheriting them or not."""
    return all(hasattr(adapter, name) for name in _methods(capability))


def require(adapter: Adapter, capability: type[Capable]) -> Capable:
    """The same adapter, typed as having the capability. Raises `CannotRun` if it has not."""
    if supports(adapter, capability):
        return adapter
    raise CannotRun(f"{adapter.name} {_WHAT_IS_LACKING[capability]}")


def is_any_module(adapter: Adapter, value: object) -> bool:
    """Whether it is borrowed if it is called, or if a callable closes over it."""
    return adapter.is_module(value) or adapter.is_pytree_module(value)


def is_out_of_memory(adapter: Adapter, error: BaseException) -> bool:
    return isinstance(error, MemoryError) or adapter.classify(error) == "memory"


@cache
def _methods(capability: type) -> list[str]:
    return [name for name in vars(capability) if not name.startswith("_")]
