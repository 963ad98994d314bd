"""The arguments of the call under test, with a slot for every tensor."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pytest_dlbench.adapter import FLOATS, Adapter, Array
from pytest_dlbench.checks import tree
from pytest_dlbench.errors import DlbenchError, unknown
from pytest_dlbench.inputs import INTEGER_DTYPES, Dim, Input

UPSTREAM = "upstream gradient"

Sizes = Mapping[str, int]


@dataclass(frozen=True, eq=False)
class Slot:
    """One tensor argument: generated from `spec`, or `given` by the user.

    Attributes:
        dtype: None if it follows the precision.
        flagged: Whether the user asked for its gradient.
    """

    name: str
    dims: tuple[Dim | int, ...]
    dtype: str | None
    flagged: bool
    spec: Input | None = None
    given: Array | None = field(default=None, repr=False)
    strides: tuple[int, ...] | None = None

    @property
    def floating(self) -> bool:
        return self.dtype is None or self.dtype in FLOATS

    @property
    def layout(self) -> str:
        return self.spec.layout if self.spec else "contiguous"

    def shape(self, sizes: Sizes) -> tuple[int, ...]:
        return tuple(sizes[dim.name] if isinstance(dim, Dim) else int(dim) for dim in self.dims)


class Arguments:
    def __init__(
        self,
        adapter: Adapter,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        inplace: bool | Collection[int | str] = False,
    ) -> None:
        self._adapter = adapter
        self._given: dict[int, Slot] = {}
        self.slots: list[Slot] = []
        self.constants: dict[str, Any] = {}
        self._args = [self._take(f"input {index}", arg) for index, arg in enumerate(args)]
        self._kwargs = {key: self._take(f"input {key}", arg) for key, arg in kwargs.items()}
        self.dims = self._collect_dims()
        self.inplace = self._declared(inplace, [*range(len(args)), *kwargs])

    @property
    def timed_sizes(self) -> dict[str, int]:
        return {dim.name: dim.size for dim in self.dims}

    @property
    def differentiated(self) -> list[str]:
        """The arguments whose gradients are timed. If none asks for one, all given tensors do."""
        flagged = [slot.name for slot in self.slots if slot.flagged]
        return flagged or self.unflagged

    @property
    def unflagged(self) -> list[str]:
        return [s.name for s in self.slots if s.floating and not s.spec and not s.flagged]

    def fill(self, tensors: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        def put(_: str, leaf: Any) -> Any:
            return tensors[leaf.name] if isinstance(leaf, Slot) else leaf

        return tree.replace(self._args, put), tree.replace(self._kwargs, put)

    def _take(self, name: str, argument: Any) -> Any:
        return tree.replace(argument, self._slot_for, name)

    def _slot_for(self, name: str, value: Any) -> Any:
        if isinstance(value, Dim):
            raise DlbenchError(
                f"{name} is a bare Dim. Wrap it as Input({value.name.upper()}) for a tensor, "
                "or read the size from a tensor's shape inside the function."
            )
        if isinstance(value, Input):
            dtype = value.dtype or ("bool" if value.mask else None if value.floating else "int64")
            self.slots.append(Slot(name, value.dims, dtype, value.floating and value.grad, value))
            return self.slots[-1]
        if not self._adapter.is_tensor(value):
            self.constants[name] = value
            return value
        if id(value) not in self._given:
            self._given[id(value)] = self._given_slot(name, value)
            self.slots.append(self._given[id(value)])
        return self._given[id(value)]

    def _given_slot(self, name: str, tensor: Any) -> Slot:
        info = self._adapter.describe(tensor)
        if info.dtype not in (*FLOATS, *INTEGER_DTYPES, "bool"):
            raise DlbenchError(
                f"{name} is a {info.dtype} tensor, which dlbench cannot vary. Close over it, or "
                "pass real tensors and build it inside the function."
            )
        dtype = None if info.dtype in FLOATS else info.dtype
        array = self._adapter.to_numpy(tensor)
        flagged = info.wants_gradient and dtype is None
        return Slot(name, info.shape, dtype, flagged, given=array, strides=info.strides)

    def _collect_dims(self) -> tuple[Dim, ...]:
        dims: dict[str, Dim] = {}
        for slot in self.slots:
            for dim in (*slot.dims, slot.spec and slot.spec.integers):
                if isinstance(dim, Dim) and dims.setdefault(dim.name, dim) != dim:
                    raise DlbenchError(
                        f"Two different Dims are both called {dim.name!r}: {dims[dim.name]} and "
                        f"{dim}. Use one Dim for both, or rename one."
                    )
        return tuple(dims.values())

    def _declared(self, inplace: bool | Collection[int | str], known: list[int | str]) -> set[str]:
        choices = [*known, "upstream"]
        if isinstance(inplace, bool):
            inplace = choices if inplace else []
        elif isinstance(inplace, int | str):
            inplace = [inplace]
        names = {UPSTREAM} if "upstream" in inplace else set()
        for key in inplace:
            if key not in choices:
                raise unknown("argument in inplace=", key, map(str, choices))
            names |= {
                slot.name
                for slot in self.slots
                if slot.name == f"input {key}"
                or slot.name.startswith((f"input {key}[", f"input {key}."))
            }
        return names
