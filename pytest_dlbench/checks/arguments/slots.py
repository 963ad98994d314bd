"""Gives each tensor in the arguments a slot, which the check fills with values of its own."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from pytest_dlbench.adapter import FLOATS, Adapter, Array
from pytest_dlbench.checks.arguments.template import Location
from pytest_dlbench.checks.faults import summary
from pytest_dlbench.dims import Dim, DimExpression, Size, dims_in, size_at
from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.inputs import FP8_DTYPES, INTEGER_DTYPES, Choice, Derived, Input

_VARIED_DTYPES = (*FLOATS, *FP8_DTYPES, *INTEGER_DTYPES, "uint16", "uint32", "uint64", "bool")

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
        is_derived: Whether a `Derived` makes it. Its `dims` are then exact only at the timed sizes.
        feeds_derived: Whether a `Derived` is made from its values.
    """

    name: str
    dims: tuple[Size, ...]
    dtype: str | None
    flagged: bool
    spec: Input | None = None
    given: Array | None = field(default=None, repr=False)
    strides: tuple[int, ...] | None = None
    in_object: bool = False
    is_held: bool = False
    given_dtype: str | None = None
    is_kept: bool = False
    is_derived: bool = False
    feeds_derived: bool = False

    @property
    def floating(self) -> bool:
        return not self.is_kept and self.dtype in (None, *FLOATS, *FP8_DTYPES)

    @property
    def layout(self) -> str:
        return self.spec.layout if self.spec else "contiguous"

    @property
    def has_structure(self) -> bool:
        """Whether its elements depend on each other or on other tensors, and so cannot be cut."""
        return self.is_derived or self.feeds_derived or bool(self.spec and self.spec.has_structure)

    def shape(self, sizes: Sizes) -> tuple[int, ...]:
        return tuple(size_at(dim, sizes) for dim in self.dims)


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
        if isinstance(value, Dim | DimExpression):
            raise DlbenchError(
                f"{location.name} is a bare Dim. Write Input(DIM) for a tensor of that size, or "
                "Derived(int, DIM) for the size itself."
            )
        if isinstance(value, Choice | Derived):
            raise DlbenchError(
                f"{location.name} is a {type(value).__name__}, which has to be an argument or lie "
                "in a list, a tuple or a dict. For an object, write Derived(make_object, ...). A "
                "function on ranks takes no Derived."
            )
        if isinstance(value, Input):
            self.slots.append(generated_slot(location, value))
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


def generated_slot(location: Location, spec: Input) -> Slot:
    dtype = spec.dtype
    if dtype is None and not spec.floating:
        dtype = "bool" if spec.mask else "int64"
    flagged = spec.floating and spec.grad
    return Slot(location.name, spec.dims, dtype, flagged, spec, in_object=location.in_object)


def sizes_of(slots: Iterable[Slot]) -> list[Size | None]:
    """All that gives one of these tensors a size or a range of integers."""
    return [
        size for slot in slots for size in (*slot.dims, slot.spec.integers if slot.spec else None)
    ]


def distinct_dims(sizes: Iterable[Size | None]) -> tuple[Dim, ...]:
    """Each `Dim` that these sizes depend on, once."""
    dims: dict[str, Dim] = {}
    for dim in dims_in(*sizes):
        if dims.setdefault(dim.name, dim) != dim:
            raise DlbenchError(
                f"Two different Dims are both called {dim.name!r}: {dims[dim.name]} and "
                f"{dim}. Use one Dim for both, or rename one."
            )
    return tuple(dims.values())
