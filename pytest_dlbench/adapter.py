"""What a framework provides so that its code can be checked and timed.

Dtypes are named "fp64", "fp32", "fp16", "bf16", "bool" or as NumPy names its integers.
Devices are named as in test ids: "cpu", "cuda0".
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from numpy.typing import NDArray

from pytest_dlbench.settings import Cell

Array = NDArray[Any]
Tensor = Any
FLOATS = ("fp64", "fp32", "fp16", "bf16")


@dataclass(frozen=True)
class TensorInfo:
    """`strides` counts elements and is None for a contiguous tensor."""

    shape: tuple[int, ...]
    dtype: str
    device: str
    nbytes: int
    strides: tuple[int, ...] | None
    wants_gradient: bool


class Variable(Protocol):
    """A parameter or buffer that belongs to the user's code, on loan to dlbench."""

    @property
    def key(self) -> int:
        """Equal for two loans of the same variable."""

    @property
    def tensor(self) -> Tensor:
        """The variable as it is now, to read or to differentiate."""

    def load(self, array: Array, dtype: str, device: str) -> None:
        """Make the user's code see these values. A dtype always gets the same buffer."""

    def restore(self) -> None:
        """Hand it back as it was found."""


class Modules(Protocol):
    """The modules or layers that a callable runs, on loan to dlbench."""

    @property
    def variables(self) -> Mapping[str, Variable]: ...

    @property
    def has_modes(self) -> bool:
        """Whether training and evaluation may compute different things."""

    def prepare(self, dtype: str, training: bool, seed: int) -> None:
        """Set the dtype to compute in, the mode, and any random state that the modules hold."""

    def restore(self) -> None: ...


class Tape(Protocol):
    """A record of one forward pass."""

    def tracks(self, tensor: Tensor) -> bool:
        """Whether a gradient can flow back from `tensor`."""

    def gradients(
        self, outputs: Sequence[Tensor], sources: Sequence[Tensor], upstream: Sequence[Tensor]
    ) -> Sequence[Tensor | None]:
        """Run the backward pass, once. None stands for a source that it did not reach."""

    def leaves(self, outputs: Sequence[Tensor]) -> Sequence[Any]:
        """Every trainable variable that the pass used, to be given to `Adapter.modules`."""


class Timer(Protocol):
    name: str

    def __call__(self, run: Callable[[], object]) -> float:
        """Seconds from an idle device until all the work that `run` started is done."""


@dataclass(frozen=True)
class Built:
    """A layer of the zoo as a framework's own module or function.

    Attributes:
        weights: Takes the module's variables, by their native names, to the zoo's names and layout.
        channels_last: Whether images go in and come out as NHWC instead of NCHW.
    """

    fn: Callable[..., Any]
    weights: Callable[[Mapping[str, Array]], Mapping[str, Array]] = lambda variables: variables
    channels_last: bool = False


class Adapter(Protocol):
    """One framework. Registered in the entry-point group `dlbench.frameworks`."""

    name: str
    has_strides: bool
    seeds_cheaply: bool  # If not, only code that was seen to draw random numbers is seeded.

    def versions(self) -> dict[str, str]: ...

    def devices(self) -> list[str]: ...

    def device_name(self, device: str) -> str | None:
        """An accelerator's model, or None for the CPU."""

    def lacks(self, device: str, precision: str) -> str | None:
        """Why the device does not have this precision, or None if it does."""

    def native_device(self, device: str) -> Any: ...

    def native_dtype(self, dtype: str) -> Any: ...

    def configured(self, cell: Cell, threads: int | None) -> AbstractContextManager[None]:
        """Set the device, TF32 and threads. On exit, restore them and the random state."""

    def exploring(self, dtype: str) -> AbstractContextManager[None]:
        """Around calls that are never timed: they must not change the code that is."""

    def threads(self) -> int: ...

    def seed(self, seed: int) -> None: ...

    def classify(self, error: BaseException) -> Literal["memory", "dtype"] | None:
        """Recognise the framework's errors for exhausted memory and for a kernel that it lacks."""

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

    def to_numpy(self, tensor: Tensor) -> Array:
        """A dense copy. Half precisions come back as float32."""

    def is_module(self, value: object) -> bool:
        """Whether `value` is a module, a layer or a trainable variable."""

    def modules(self, found: Mapping[str, Any]) -> Modules:
        """Borrow what `is_module` accepted. The keys prefix the variables' names."""

    def is_lazy(self, module: Any) -> bool:
        """Whether a module has yet to create its weights, on its first call."""

    def in_mode(self, fn: Callable[..., Any], training: bool) -> Callable[..., Any]:
        """`fn`, told the mode if this framework passes it as an argument."""

    def no_gradients(self) -> AbstractContextManager[Any]: ...

    def recording(
        self, sources: Sequence[Tensor], nested: bool = False
    ) -> AbstractContextManager[Tape]:
        """Record a forward pass. With `nested`, its backward pass is differentiable in turn."""

    def timer(self, device: str) -> Timer: ...

    def device_memory(self, device: str, run: Callable[[], object]) -> int:
        """The most bytes that `run` adds on an accelerator."""

    def build(self, layer: Any) -> Built:
        """Build a layer of the zoo with the zoo's weights."""
