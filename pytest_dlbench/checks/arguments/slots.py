"""Gives each tensor in the arguments a slot, which the check fills with values of its own."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from pytest_dlbench.adapter import FLOATS, Adapter, Array
from pytest_dlbench.checks.arguments.template import Location
from pytest_dlbench.checks.faults import summary
from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.inputs import INTEGER_DTYPES, Dim, Input

_VARIED_DTYPES = (*FLOATS, *INTEGER_DTYPES, "uint16", "uint32", "uint64", "bool")

# The size of each `Dim`, by its name.
Sizes = Mapping[str, int]


@dataclass(frozen=True, eq=False)
class Slot:
    """One tensor argument: generated from `spec`, or `given` by the user.

    Attributes:
        dtype: None if it follows the precision.
        flagged: Whether the user asked for its gradient.
        in_object: Whether it lies inside an ordinary object or a pytree.
        is_held: The same, unless that object is itself a tensor, as a sparse one is.
        given_dtype: The dtype that the user's tensor has.
        is_kept: Whether it is a table of constants, which is never cast.
    """

    name: str
    dims: tuple[Dim | int, ...]
    dtype: str | None
    flagged: bool
    spec: Input | None = None
    given: Array | None = field(default=None, repr=False)
    strides: tuple[int, ...] | None = None
    in_object: bool = False
    is_held: bool = False
    given_dtype: str | None = None
    is_kept: bool = False

    @property
    def floating(self) -> bool:
        return not self.is_kept and (self.dtype is None or self.dtype in FLOATS)

    @property
    def layout(self) -> str:
        return self.spec.layout if self.spec else "contiguous"

    def shape(self, sizes: Sizes) -> tuple[int, ...]:
        return tuple(sizes[dim.name] if isinstance(dim, Dim) else int(dim) for dim in self.dims)


class SlotCollector:
    """Is shown every value in the arguments, and sorts it into a slot, a constant or a module.

    Attributes:
        constants: What is no tensor, through every level of containers, by path.
        private_modules: The modules that ordinary objects hold, by path.
    """

    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter
        self.slots: list[Slot] = []
        self.constants: dict[str, Any] = {}
        self.private_modules: dict[str, Any] = {}
        # Each tensor is held, or the id of one that a pytree has just made could come again.
        self._given: dict[int, tuple[Any, str]] = {}

    def slot_for(self, location: Location, value: Any) -> str | None:
        """The name of the value's slot, or None if every call gets the value itself."""
        if isinstance(value, Dim):
            raise DlbenchError(
                f"{location.name} is a bare Dim. Wrap it as Input({value.name.upper()}) for a "
                "tensor, or read the size from a tensor's shape inside the function."
            )
        if isinstance(value, Input):
            self.slots.append(_generated_slot(location, value))
            return location.name
        if self._adapter.is_tensor(value) and not self._is_objects_variable(location, value):
            return self._slot_for_tensor(location, value)
        if not location.is_private:
            self.constants[location.name] = value
        elif self._adapter.is_module(value):
            self.private_modules[location.name] = value
        return None

    def _is_objects_variable(self, location: Location, tensor: Any) -> bool:
        """Where tensors are immutable, none can stand in for a variable that an object assigns."""
        adapter = self._adapter
        return location.in_object and adapter.is_module(tensor) and adapter.copy(tensor) is tensor

    def _slot_for_tensor(self, location: Location, tensor: Any) -> str | None:
        """A tensor that is given twice has one slot."""
        if id(tensor) not in self._given:
            if location.is_held and self._is_unreadable_constant(tensor):
                return None
            self._given[id(tensor)] = tensor, location.name
            self.slots.append(self._given_slot(location, tensor))
        _, name = self._given[id(tensor)]
        return name

    def _is_unreadable_constant(self, tensor: Any) -> bool:
        """Whether it has no values that NumPy can hold, as a quantized or a meta tensor has not."""
        try:
            self._adapter.to_numpy(tensor)
        except (RuntimeError, TypeError):
            # One that asks for a gradient must not go unchecked, and `_given_slot` refuses it.
            return not self._adapter.describe(tensor).wants_gradient
        return False

    def _given_slot(self, location: Location, tensor: Any) -> Slot:
        name = location.name
        advice = "Close over it, or pass real tensors and build it inside the function."
        try:
            info = self._adapter.describe(tensor)
            array = self._adapter.to_numpy(tensor)
        except (RuntimeError, TypeError) as error:
            raise DlbenchError(
                f"{name} is a tensor that dlbench cannot read ({summary(error)}). {advice}"
            ) from error
        # In an object, one of another dtype is a table of constants, and keeps its dtype.
        if info.dtype not in _VARIED_DTYPES and (info.wants_gradient or not location.in_object):
            raise DlbenchError(
                f"{name} is a {info.dtype} tensor, which dlbench cannot vary. {advice}"
            )
        is_float = info.dtype in FLOATS
        return Slot(
            name,
            dims=info.shape,
            dtype=None if is_float else info.dtype,
            flagged=is_float and (info.wants_gradient or location.trainable),
            given=array,
            strides=info.strides,
            in_object=location.in_object,
            is_held=location.is_held,
            given_dtype=info.dtype,
        )


def _generated_slot(location: Location, spec: Input) -> Slot:
    dtype = spec.dtype
    if dtype is None and not spec.floating:
        dtype = "bool" if spec.mask else "int64"
    flagged = spec.floating and spec.grad
    return Slot(location.name, spec.dims, dtype, flagged, spec, in_object=location.in_object)


def dims_of(slots: Iterable[Slot]) -> tuple[Dim, ...]:
    """Each `Dim` that gives a size or a range of integers, once."""
    dims: dict[str, Dim] = {}
    for slot in slots:
        integers = slot.spec.integers if slot.spec else None
        for dim in (*slot.dims, integers):
            if isinstance(dim, Dim) and dims.setdefault(dim.name, dim) != dim:
                raise DlbenchError(
                    f"Two different Dims are both called {dim.name!r}: {dims[dim.name]} and "
                    f"{dim}. Use one Dim for both, or rename one."
                )
    return tuple(dims.values())
