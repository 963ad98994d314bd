"""What an adapter says about weights that are not plain tensors, such as quantised ones."""

from collections.abc import Iterable, Mapping
from typing import Protocol

from pytest_dlbench.adapter import Array, Modules


class PackedWeight(Protocol):
    """A weight in a form of its own, which only its own kernels can read.

    It is no `Variable`, since it cannot be given other values. At a timed precision its kernels
    run. In float64 the framework's plain operators run instead, on the values that it stands for.
    """

    @property
    def nbytes(self) -> int: ...

    @property
    def multiplied(self) -> int:
        """How many values it stands for in products. It is 0 for a table that is only looked up."""

    @property
    def step(self) -> float:
        """The widest gap between two values that it can hold, over its largest magnitude."""

    @property
    def input_step(self) -> float:
        """The same for what its kernels round their input to. It is 0 if they do not."""

    @property
    def passes_gradients(self) -> bool:
        """Whether its kernels have a gradient for their input."""

    def values(self) -> Array | None:
        """What it stands for, if it has a way to say."""

    def place(self, dtype: str, device: str) -> None:
        """Make its kernels take tensors of this dtype on this device, until it is restored."""


def packed_weights(groups: Iterable[Modules]) -> Mapping[str, PackedWeight]:
    """By their native names. Modules that can have any list them as `packed`."""
    return {
        name: weight
        for modules in groups
        for name, weight in getattr(modules, "packed", {}).items()
    }
