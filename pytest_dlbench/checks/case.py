"""The call under test: a callable, its arguments and its variables, borrowed until `close`."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

from pytest_dlbench.adapter import (
    Adapter,
    Array,
    Modules,
    Part,
    SupportsAutograd,
    Variable,
    supports,
)
from pytest_dlbench.checks import values
from pytest_dlbench.checks.arguments import Arguments, discovery
from pytest_dlbench.checks.examples import Example
from pytest_dlbench.checks.implementation import Implementation
from pytest_dlbench.checks.numpy_reference import NumPyReference
from pytest_dlbench.checks.precision import rounded
from pytest_dlbench.checks.request import Request
from pytest_dlbench.checks.tensor_names import is_buffer
from pytest_dlbench.settings import Cell


class Case:
    """Attributes:
    kernel: The callable as it is timed.
    initial: The values of its variables, named "parameter weight" or "buffer running_mean".
    trainable: The names of the variables that have gradients.
    varied: The variables that drawn examples give other values.
    tolerance: The relative error that the user allows, whatever the precision.
    upstream_scale: The scale of upstream gradients.
    is_rival: Whether it is a rival with nothing but the kernel for a reference.
    """

    def __init__(
        self,
        adapter: Adapter,
        cell: Cell,
        fn: Callable[..., Any],
        arguments: Arguments,
        tolerance: float,
        is_rival: bool = False,
    ) -> None:
        self.adapter, self.cell, self.arguments = adapter, cell, arguments
        self.timed = Example(arguments.timed_sizes, seed=0, timed_values=True)
        self.initial: dict[str, Array] = {}
        self.trainable: list[str] = []
        self.varied: set[str] = set()
        self.tolerance, self.upstream_scale = tolerance, 1.0
        self.is_rival = is_rival
        self._native_names: dict[str, str] = {}
        self._rounded: dict[tuple[str, int | None], Array] = {}
        self._cleanup = ExitStack()
        self._cleanup.callback(arguments.restore)
        bare = Implementation(
            adapter, cell.device, arguments, fn, (), (), {}, cell.dtype, under_test=True
        )
        # A training step is compiled as a whole, not its forward pass alone.
        mode = None if cell.phase == "train" else cell.mode
        self.kernel = replace(bare, mixed=cell.precision == "autocast", mode=mode)
        self.adopt(self._found(fn))

    def close(self) -> None:
        self.kernel.compiled.clear()
        self._cleanup.close()

    @property
    def has_modes(self) -> bool:
        return any(modules.has_modes for modules in self.kernel.modules)

    @property
    def parts(self) -> list[Part]:
        return [part for modules in self.kernel.modules for part in modules.parts]

    @property
    def parameters(self) -> int:
        return sum(self.initial[name].size for name in self.trainable)

    @property
    def differentiated(self) -> tuple[str, ...]:
        """What a backward pass is timed for. Beside parameters, an object's tensors are state."""
        slots = self.arguments.slots
        state = {slot.name for slot in slots if slot.in_object and not slot.flagged}
        arguments = (
            n for n in self.arguments.differentiated if not (self.trainable and n in state)
        )
        return (*arguments, *self.trainable)

    def is_statistic(self, name: str) -> bool:
        return is_buffer(name) and self.initial[name].dtype.kind == "f"

    def adopt(self, found: Mapping[str, Any]) -> None:
        """Count these modules and parameters as the kernel's own."""
        borrowed = self._borrow(found)
        variables = list(self.kernel.variables)
        for native_name, variable in _variables_of(borrowed).items():
            trainable = variable.trainable
            name = f"{'parameter' if trainable else 'buffer'} {native_name}"
            variables.append((name, variable))
            self._native_names[native_name] = name
            self.initial[name] = self.adapter.to_numpy(variable.tensor)
            if trainable:
                self.trainable.append(name)
        every = [*self.kernel.modules, *borrowed]
        self.kernel = replace(self.kernel, modules=every, variables=variables, compiled={})

    def values(self, example: Example, seed: int = 0) -> dict[str, Array]:
        """Every tensor's values, rounded to the precision. `seed` varies the parameters."""
        dtype = self.cell.dtype
        arrays = {slot.name: values.argument(slot, example, dtype) for slot in self.arguments.slots}
        for name, array in self.initial.items():
            # One variation serves a whole run: large weights cost more to draw than to use.
            key = (name, seed if name in self.varied and not example.timed_values else None)
            if key not in self._rounded:
                array = array if key[1] is None else values.varied(array, seed, name)
                self._rounded[key] = rounded(array, dtype) if array.dtype.kind == "f" else array
            arrays[name] = self._rounded[key]
        return arrays

    def numpy_reference(self, fn: Callable[..., Any]) -> NumPyReference:
        parameters = self._native_names if _takes(fn, "parameters") else None
        return NumPyReference(self.arguments, fn, parameters, self._passes_mode(fn))

    def native_reference(self, fn: Callable[..., Any]) -> tuple[Implementation, set[str]]:
        """A reference in the kernel's framework, and the kernel's variables that it shares."""
        # Put back first, so that variables which the reference shares are borrowed as found.
        self.put_back()
        borrowed = self._borrow(self._found(fn))
        theirs = _variables_of(borrowed)
        ours = {variable.key: name for name, variable in self.kernel.variables}
        shared = {ours[v.key] for v in theirs.values() if v.key in ours}
        own = {name: v for name, v in theirs.items() if v.key not in ours}
        arrays = {name: self.adapter.to_numpy(variable.tensor) for name, variable in own.items()}
        free = {
            n: self.initial[name] for n, name in self._native_names.items() if name not in shared
        }
        pairs = {t: self._native_names[n] for t, n in discovery.pair(free, arrays).items()}
        variables: list[tuple[str, Variable]] = [
            (pairs.get(name, f"reference's {name}"), variable) for name, variable in own.items()
        ]
        side = replace(
            self.kernel,
            fn=fn,
            modules=[*self.kernel.modules, *borrowed],
            variables=[*self.kernel.variables, *variables],
            defaults={f"reference's {name}": array for name, array in arrays.items()},
            under_test=False,
            mode=None,
            takes_mode=self._passes_mode(fn) and not self.adapter.is_module(fn),
        )
        return side, shared | set(pairs.values())

    def _passes_mode(self, reference: Callable[..., Any]) -> bool:
        return self.has_modes and _takes(reference, "training")

    def _found(self, fn: Callable[..., Any]) -> dict[str, Any]:
        found = discovery.find_modules(
            self.adapter, fn, self.arguments.constants, self.arguments.private_modules
        )
        if any(map(self.adapter.is_lazy, found.values())):
            bare = Implementation(self.adapter, "cpu", self.arguments, fn, (), (), {}, "fp32")
            arrays = {s.name: values.argument(s, self.timed, "fp32") for s in self.arguments.slots}
            # If the call cannot work, the first real one will say why.
            with suppress(Exception):
                bare.run(arrays, Request(self.timed, "fp32", training=False, record=False))
        return found

    def _borrow(self, found: Mapping[str, Any]) -> list[Modules]:
        if not supports(self.adapter, SupportsAutograd):
            return []
        modules = self.adapter.modules(found)
        self._cleanup.callback(modules.restore)
        for variable in modules.variables.values():
            self._cleanup.callback(variable.restore)
        return [modules]

    def put_back(self) -> None:
        """Leave the kernel's variables as they were found, until its next call."""
        for _, variable in self.kernel.variables:
            variable.restore()
        for modules in self.kernel.modules:
            modules.restore()


def _variables_of(borrowed: list[Modules]) -> dict[str, Variable]:
    return {name: v for modules in borrowed for name, v in modules.variables.items()}


def _takes(fn: Callable[..., Any], name: str) -> bool:
    try:
        return name in inspect.signature(fn).parameters
    except (TypeError, ValueError):  # Functions written in C often have no signature.
        return False
