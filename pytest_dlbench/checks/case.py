"""The call under test, and the references that it can be compared with."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np

from pytest_dlbench.adapter import (
    Adapter,
    Array,
    Modules,
    Part,
    SupportsAutograd,
    SupportsLargeTensors,
    Variable,
    has_constants,
    is_any_module,
    is_fixed,
    is_lent_by_call,
    require,
    supports,
)
from pytest_dlbench.checks import thresholds, values
from pytest_dlbench.checks.arguments import Arguments, discovery
from pytest_dlbench.checks.derived import DerivedArguments
from pytest_dlbench.checks.device_execution import DeviceExecution
from pytest_dlbench.checks.device_values import is_drawn_on_device
from pytest_dlbench.checks.examples import Example, halved_to
from pytest_dlbench.checks.implementation import Implementation, StagedTensors
from pytest_dlbench.checks.numpy_reference import NumPyReference
from pytest_dlbench.checks.precision import FORMATS, rounded
from pytest_dlbench.checks.quantised import rounded_alike
from pytest_dlbench.checks.request import Outcome, Request
from pytest_dlbench.checks.sketches import Sketch
from pytest_dlbench.checks.stored_weights import as_stored, initial_values
from pytest_dlbench.checks.tensor_names import (
    is_buffer,
    reference_variable_name,
    variable_name,
)
from pytest_dlbench.quantisation import PackedWeight, packed_weights
from pytest_dlbench.settings import Cell


class Case:
    """A callable with its arguments and variables, which the check may change until `close`.

    Attributes:
        kernel: The callable as it is timed.
        timed: The example that is timed.
        initial: The values of its variables, named "parameter weight" or "buffer running_mean".
        trainable: The names of the variables that have gradients.
        sketches: For a large model's large weights, what reduces their gradients.
        varied: The variables that drawn examples give other values.
        tolerance: The relative error that the user allows, whatever the precision.
        upstream_scale: The scale of upstream gradients.
        is_rival: Whether it is a rival with nothing but the kernel for a reference.
        lends_weights: Whether a reference module is given its weights, where the two are alike.
        stored_in_fp8: The dtype of each result that the kernel stores in 8 bits, by its name.
        fills_containers: Whether a model's part changes a list or the like that it is handed.
        narrow_parts: The parts of a model that refuse float64, with the dtype that each takes.
        unseen_in_narrow_parts: The relative L2 error that the gradients of those in half precision
            may have unseen.
    """

    def __init__(
        self,
        adapter: Adapter,
        cell: Cell,
        fn: Callable[..., Any],
        arguments: Arguments,
        tolerance: float,
        is_rival: bool = False,
        derived: DerivedArguments | None = None,
    ) -> None:
        self.adapter = adapter
        self.cell = cell
        self.arguments = arguments
        self.tolerance = tolerance
        self.is_rival = is_rival
        self.lends_weights = True
        self.stored_in_fp8: dict[str, str] = {}
        self.fills_containers = False
        self.narrow_parts: dict[Part, str] = {}
        self.unseen_in_narrow_parts = 0.0
        self._derived = derived
        self.timed = Example(arguments.timed_sizes, seed=0, timed_values=True)
        self.initial: dict[str, Array] = {}
        self.trainable: list[str] = []
        self.sketches: dict[str, Sketch] = {}
        self.varied: set[str] = set()
        self.upstream_scale = 1.0
        self._names_by_native_name: dict[str, str] = {}
        self._rounded: dict[tuple[str, int | None], Array] = {}
        self._large_tensors: StagedTensors | None = None
        self._cleanup = ExitStack()
        self._cleanup.callback(arguments.restore)
        self.kernel = Implementation(
            adapter,
            cell.device,
            arguments,
            fn,
            cell.dtype,
            under_test=True,
            mixed=cell.precision == "autocast",
            # A training step is compiled as a whole, not its forward pass alone.
            mode=None if cell.phase == "train" else cell.mode,
        )
        self.adopt(self._find_modules(fn))
        if any(map(is_lent_by_call, self.kernel.modules)):
            # Otherwise each of their operators would be compiled alone, for every drawn shape.
            self.kernel = replace(self.kernel, mode=cell.mode)

    def close(self) -> None:
        """Leave the user's objects, modules and variables as they were found."""
        self.kernel.compiled.clear()
        self.release_timed_values()
        self._cleanup.close()

    @property
    def has_modes(self) -> bool:
        return any(modules.has_modes for modules in self.kernel.modules)

    @property
    def parts(self) -> list[Part]:
        return [part for modules in self.kernel.modules for part in modules.parts]

    @property
    def packed(self) -> Mapping[str, PackedWeight]:
        return packed_weights(self.kernel.modules)

    @property
    def quantises_activations(self) -> bool:
        return any(part.input_step for part in self.parts)

    @property
    def parameters(self) -> int:
        """The number of trainable values."""
        return sum(self.initial[name].size for name in self.trainable)

    @property
    def differentiated(self) -> tuple[str, ...]:
        """What a backward pass is timed for. Beside parameters, an object's tensors are state."""
        names = self.arguments.differentiated
        if self.trainable:
            slots = self.arguments.slots
            state = {slot.name for slot in slots if slot.in_object and not slot.flagged}
            names = [name for name in names if name not in state]
        return (*names, *self.trainable)

    def is_statistic(self, name: str) -> bool:
        """Whether it is a floating-point buffer, such as a running mean."""
        return is_buffer(name) and self.initial[name].dtype.kind == "f"

    def adopt(self, found: Mapping[str, Any]) -> None:
        """Count these modules and parameters as the kernel's own."""
        added = self._take_over(found)
        variables = list(self.kernel.variables)
        arrays = initial_values(self.adapter, _variables_of(added))
        for native_name, variable in _variables_of(added).items():
            name = variable_name(native_name, variable.trainable)
            variables.append((name, variable))
            self._names_by_native_name[native_name] = name
            self.initial[name] = arrays[native_name]
            if as_stored(self.initial[name]):
                self.sketches[name] = Sketch(name, self.initial[name].shape)
            if variable.trainable:
                self.trainable.append(name)
        modules = [*self.kernel.modules, *added]
        self.kernel = replace(self.kernel, modules=modules, variables=variables, compiled={})

    def copy_weights(self) -> None:
        """Hold every weight as an array, and sketch no gradient, as a kernel's check needs."""
        for name in self.sketches:
            self.initial[name] = np.array(self.initial[name])
        self.sketches = {}
        self._rounded.clear()

    def values(self, example: Example, seed: int = 0) -> dict[str, Array]:
        """Every tensor's values, rounded to the precision, but for those drawn on the device.

        `seed` varies the parameters.
        """
        arrays = {
            slot.name: values.argument(slot, example, self.cell.dtype)
            for slot in self.arguments.slots
            if not is_drawn_on_device(slot, example)
        }
        return arrays | self.derived_values(example) | self.variable_values(example, seed)

    def derived_values(self, example: Example) -> dict[str, Array]:
        """What each `Derived` makes for this example. Raises `Discard` if one refuses it."""
        return self._derived.values(example) if self._derived else {}

    @property
    def derived_when_timed(self) -> dict[str, Any]:
        """The arguments that a `Derived` made for the timed example, by name."""
        return self._derived.made_when_timed if self._derived else {}

    def tolerance_of(self, name: str) -> float:
        """The relative error that this result is allowed, whatever the precision."""
        dtype = self.stored_in_fp8.get(name)
        return max(self.tolerance, FORMATS[dtype].floor if dtype else 0.0)

    def variable_values(self, example: Example, seed: int = 0) -> dict[str, Array]:
        arrays = {}
        for name, variable in self.kernel.variables:
            is_varied = name in self.varied and not (example.timed_values or is_fixed(variable))
            arrays[name] = self._rounded_variable(name, seed if is_varied else None)
        return arrays

    def _rounded_variable(self, name: str, seed: int | None) -> Array:
        """With no seed, its initial values. They are cached: drawing costs more than using them."""
        if (name, seed) not in self._rounded:
            array = self.initial[name]
            if seed is not None and array.dtype.kind == "f":
                array = values.varied(array, seed, name)
            if stored := as_stored(array):
                array = stored.rounded(self.cell.dtype)
            elif array.dtype.kind == "f":
                array = rounded(array, self.cell.dtype)
            self._rounded[name, seed] = array
        return self._rounded[name, seed]

    def stage_timed_values(self) -> StagedTensors:
        """The timed values, in tensors on the device. Large ones are staged only once."""
        if not self.timed.on_device:
            return self.kernel.stage(self.values(self.timed), self.timed)
        if self._large_tensors is None:
            self._large_tensors = self.stage_on_device(self.timed)
        # An earlier call may have marked a tensor as wanting a gradient.
        detached = require(self.adapter, SupportsLargeTensors).detached
        tensors = {name: detached(t) for name, t in self._large_tensors.tensors.items()}
        return replace(self._large_tensors, tensors=tensors)

    def stage_on_device(self, example: Example, seed: int = 0) -> StagedTensors:
        """The kernel's tensors, with no copy of its arguments left on the host."""
        staged = self.kernel.stage(self.values(example, seed), example)
        others = {name: a for name, a in staged.values.items() if name not in staged.tensors}
        return StagedTensors(others, staged.tensors)

    def release_timed_values(self) -> None:
        """Large ones will be staged afresh when they are next needed."""
        self._large_tensors = None

    def run_timed_values(self, request: Request) -> Outcome:
        if not self.timed.on_device:
            return self.kernel.run(self.values(self.timed), request)
        outcome = DeviceExecution(self.kernel, self.stage_timed_values(), request).run()
        if outcome.changed.keys() - self.arguments.inplace:
            self.release_timed_values()
        return outcome

    def use_device(self, on_device: bool) -> None:
        """Whether the timed values are drawn and compared on the device, or on the host."""
        self.timed = replace(self.timed, on_device=on_device)
        self.release_timed_values()

    @property
    def timed_on_host(self) -> Example:
        """The timed example, or if that stays on the device, a smaller one like it."""
        if not self.timed.on_device:
            return self.timed
        sizes = halved_to(self.arguments, self.timed.sizes, thresholds.HOST_EXAMPLE)
        return replace(self.timed, sizes=sizes, on_device=False)

    def numpy_reference(self, fn: Callable[..., Any]) -> NumPyReference:
        """`fn` as a reference that takes arrays."""
        parameters = self._names_by_native_name if _takes(fn, "parameters") else None
        return NumPyReference(self.arguments, fn, parameters, self._wants_mode(fn))

    def native_reference(self, fn: Callable[..., Any]) -> tuple[Implementation, set[str]]:
        """A reference in the kernel's framework, and the kernel's variables that it also has."""
        # Put back first, so that a variable which the reference shares is later restored as found.
        self.put_back()
        added = self._take_over(self._find_modules(fn))
        theirs = _variables_of(added)
        ours = {variable.key: name for name, variable in self.kernel.variables}
        shared = {ours[variable.key] for variable in theirs.values() if variable.key in ours}
        own = {name: variable for name, variable in theirs.items() if variable.key not in ours}
        arrays = initial_values(self.adapter, own)
        # With a tolerance, the user asks how far the quantised model is from the reference.
        if not self.tolerance:
            arrays |= rounded_alike(self.packed, arrays)
        counterparts = self._counterparts(arrays, shared) if self.lends_weights else {}
        variables = [
            (counterparts.get(name, reference_variable_name(name)), variable)
            for name, variable in own.items()
        ]
        reference = replace(
            self.kernel,
            fn=fn,
            modules=[*self.kernel.modules, *added],
            variables=[*self.kernel.variables, *variables],
            defaults={reference_variable_name(name): array for name, array in arrays.items()},
            under_test=False,
            mode=None,
            takes_mode=self._wants_mode(fn) and not is_any_module(self.adapter, fn),
        )
        return reference, shared | set(counterparts.values())

    def _counterparts(self, theirs: Mapping[str, Array], shared: set[str]) -> dict[str, str]:
        """For a reference's own variables, the names of the kernel's that play the same parts."""
        names = self._names_by_native_name
        ours = {native: self.initial[name] for native, name in names.items() if name not in shared}
        pairs = discovery.pair_variables(ours, theirs)
        return {their_name: names[native] for their_name, native in pairs.items()}

    def _wants_mode(self, reference: Callable[..., Any]) -> bool:
        return self.has_modes and _takes(reference, "training")

    def _find_modules(self, fn: Callable[..., Any]) -> dict[str, Any]:
        found = discovery.find_modules(
            self.adapter, fn, self.arguments.constants, self.arguments.private_modules
        )
        if any(map(self.adapter.is_lazy, found.values())):
            self._create_lazy_weights(fn)
        return found

    def _create_lazy_weights(self, fn: Callable[..., Any]) -> None:
        """A lazy module makes its weights on its first call."""
        plain = Implementation(self.adapter, "cpu", self.arguments, fn, "fp32")
        slots = self.arguments.slots
        arrays = {slot.name: values.argument(slot, self.timed, "fp32") for slot in slots}
        # If the call cannot work, the first real one will say why.
        with suppress(Exception):
            plain.run(arrays, Request(self.timed, "fp32", training=False, record=False))

    def _take_over(self, found: Mapping[str, Any]) -> list[Modules]:
        """Control these modules until `close`. An adapter without autograd has none."""
        if not supports(self.adapter, SupportsAutograd):
            return []
        modules = self.adapter.modules(found)
        self._cleanup.callback(modules.restore)
        for variable in modules.variables.values():
            self._cleanup.callback(variable.restore)
        return [modules]

    @contextmanager
    def constants_held(self, run_at_the_point: Callable[[], object]) -> Iterator[None]:
        """Around finite differences, which must not move what a layer defines as a constant."""
        with ExitStack() as stack:
            for modules in self.kernel.modules:
                if has_constants(modules):
                    stack.enter_context(modules.constants_held(run_at_the_point))
            yield

    def put_back(self) -> None:
        """Leave the kernel's variables as they were found, until its next call."""
        for _, variable in self.kernel.variables:
            variable.restore()
        for modules in self.kernel.modules:
            modules.restore()


def _variables_of(groups: list[Modules]) -> dict[str, Variable]:
    return {name: variable for modules in groups for name, variable in modules.variables.items()}


def _takes(fn: Callable[..., Any], name: str) -> bool:
    try:
        return name in inspect.signature(fn).parameters
    except (TypeError, ValueError):  # Functions written in C often have no signature.
        return False
