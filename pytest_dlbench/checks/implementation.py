"""Runs one implementation, the kernel or its reference, on an example's values."""

import random
import time
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Protocol, TypeVar

import numpy as np

from pytest_dlbench.adapter import (
    FLOATS,
    Adapter,
    Array,
    FreezableVariable,
    Modules,
    Shape,
    SupportsAutograd,
    SupportsCompiling,
    SupportsLargeTensors,
    SupportsLargeWeights,
    SupportsTraining,
    Tape,
    Tensor,
    TensorInfo,
    Variable,
    WeightAccess,
    WeightValues,
    adds_loss,
    is_fixed,
    is_lent_by_call,
    require,
    supports,
)
from pytest_dlbench.checks import error_text, layouts, thresholds
from pytest_dlbench.checks.arguments import Arguments, Slot, tree
from pytest_dlbench.checks.arguments.warm_up import WarmUp
from pytest_dlbench.checks.autotuning import Autotuning
from pytest_dlbench.checks.device_values import DeviceValues
from pytest_dlbench.checks.examples import Example, element_count
from pytest_dlbench.checks.outputs import as_array, has_changed, split_outputs
from pytest_dlbench.checks.precision import FORMATS, rounded
from pytest_dlbench.checks.request import Outcome, Request, Values
from pytest_dlbench.checks.stored_weights import as_stored, stored_for
from pytest_dlbench.checks.tensor_names import (
    ADDED_LOSS,
    UPSTREAM,
    gradient_name,
    is_parameter,
    is_write,
    write_name,
)
from pytest_dlbench.inputs import FP8_DTYPES
from pytest_dlbench.quantisation import packed_weights

T = TypeVar("T")

# The generators of Python, NumPy and the frameworks all accept a seed below this.
SEED_LIMIT = 2**32
# At second order, the upstream gradient is multiplied by 1 + output / this. Outputs are mostly
# within 4 of zero, so it seldom changes its sign.
_OUTPUT_DAMPING = 4


@dataclass
class StagedTensors:
    """An example's values, and the tensors on the device that hold them."""

    values: Values
    tensors: dict[str, Tensor]
    upstream: dict[str, Tensor] = field(default_factory=dict)


class Guards(Protocol):
    """Executes a request in a way that shows misuse of memory, if it is one that they cover."""

    def execute(
        self, implementation: "Implementation", values: Values, request: Request
    ) -> Outcome: ...


@dataclass(frozen=True)
class Implementation:
    """A callable in a framework, to be run at one dtype.

    Attributes:
        variables: Each under the name that its values go by.
        defaults: The values of the variables that an example has none for.
        under_test: Whether it is the kernel as it is timed, which alone sees unusual layouts.
        takes_mode: Whether `fn` is to be given `training=`.
        mixed: Whether fp32 stands for mixed precision.
        widens_on_use: Whether a request leaves stored weights out of memory. For float64 alone.
        around: Is called in the place of the callable, with that as its first argument.
        mode: What to compile it with.
        jitter: In a model's eager passes, it replaces the output of each layer that has weights.
        guards, autotuning: A kernel's check sets them once the first calls are made.
    """

    adapter: Adapter
    device: str
    arguments: Arguments
    fn: Callable[..., Any]
    dtype: str
    modules: Sequence[Modules] = ()
    variables: Sequence[tuple[str, Variable]] = ()
    defaults: Values = field(default_factory=dict)
    under_test: bool = False
    takes_mode: bool = False
    mixed: bool = False
    widens_on_use: bool = False
    around: Callable[..., Any] | None = None
    mode: str | None = None
    jitter: Callable[[int, Tensor], Tensor] | None = None
    guards: Guards | None = None
    autotuning: Autotuning | None = None
    compiled: dict[Hashable, Callable[..., Any]] = field(default_factory=dict, repr=False)

    def run(self, values: Values, request: Request) -> Outcome:
        """Stage the values and execute the request. A failure that copies would cure is retried."""
        arguments = self.arguments
        changed_before = set(arguments.changed)
        try:
            with self.context(request.example):
                if self.guards:
                    return self.guards.execute(self, values, request)
                return self.execute(self.stage(values, request.example), request)
        except Exception as error:
            in_objects = {slot.name for slot in arguments.slots if slot.in_object}
            # One of the user's objects may have been put back while it was still in use.
            has_new_copies = arguments.changed != changed_before
            if error_text.is_refused_write(error) and not in_objects <= arguments.copied:
                arguments.copied |= in_objects
            elif not has_new_copies:
                raise
        return self.run(values, request)

    def execute(self, staged: StagedTensors, request: Request) -> Outcome:
        """Compute what is requested from tensors that are on the device already."""
        stored = self._stored_weights(staged.values) if self.widens_on_use else {}
        if not stored:
            return Execution(self, staged, request).run()
        adapter = require(self.adapter, SupportsLargeWeights)
        with adapter.widening(list(stored.items()), self.device):
            rest = [(name, variable) for name, variable in self.variables if variable not in stored]
            replace(self, variables=rest).load_variables(staged.values)
            return Execution(self, staged, request, is_loaded=True).run()

    def _stored_weights(self, values: Values) -> dict[Variable, WeightValues]:
        """The variables that can be loaded from a user's own tensor, with no array between."""
        found = {}
        for name, variable in self.variables:
            if stored := stored_for(variable, self._values_of(name, values)):
                found[variable] = stored.values
        return found

    def _values_of(self, variable: str, values: Values) -> Array:
        return values[variable] if variable in values else self.defaults[variable]

    @contextmanager
    def context(self, example: Example) -> Iterator[None]:
        """What a call on this example runs in. Only the timed call may compile or tune."""
        is_timed_shape = example.sizes == self.arguments.timed_sizes
        with ExitStack() as stack:
            is_varied = example.layouts or example.evaluation or example.frozen
            if not (self.under_test and is_timed_shape) or is_varied:
                stack.enter_context(self.adapter.exploring(self.dtype))
            is_small = element_count(self.arguments, example.sizes) < thresholds.HOST_EXAMPLE
            if is_small and not (self.under_test and is_timed_shape):
                stack.enter_context(self.adapter.compiling_quickly())
            if self.autotuning:
                stack.enter_context(self.autotuning.held(self.under_test, example))
            yield

    def stage(self, values: Values, example: Example) -> StagedTensors:
        """Put the arguments' values on the device, in this dtype and the example's layouts.

        An argument that `values` lacks is drawn there.
        """
        tensors = {}
        for slot in self.arguments.slots:
            dtype = self.dtype_of(slot)
            if slot.name in values:
                array = values[slot.name]
                strides = self.strides_of(slot, example, array.shape)
                tensors[slot.name] = self.adapter.tensor(array, dtype, self.device, strides)
            else:
                drawn = self._device_values(example).argument(slot, dtype)
                tensors[slot.name] = self.in_layout(slot, example, drawn)
        return StagedTensors(values, tensors)

    def in_layout(self, slot: Slot, example: Example, tensor: Tensor) -> Tensor:
        """A contiguous tensor on the device, in the layout that the example gives this argument."""
        strides = self.strides_of(slot, example, tuple(tensor.shape))
        if strides is None:
            return tensor
        return require(self.adapter, SupportsLargeTensors).restrided(tensor, strides)

    def _device_values(self, example: Example) -> DeviceValues:
        return DeviceValues(require(self.adapter, SupportsLargeTensors), self.device, example)

    def strides_of(self, slot: Slot, example: Example, shape: Shape) -> tuple[int, ...] | None:
        if not (self.under_test and self.adapter.has_strides):
            return None
        if drawn := example.layouts.get(slot.name):
            return layouts.strides(drawn, shape)
        if slot.is_derived and slot.strides and shape != slot.shape(self.arguments.timed_sizes):
            return layouts.in_the_order_of(slot.strides, shape)
        return slot.strides or layouts.strides(slot.layout, shape)

    def dtype_of(self, slot: Slot) -> str:
        # In float64, even an input with a dtype of its own is widened.
        if slot.dtype is None or (slot.floating and self.dtype == "fp64"):
            return self.dtype
        return slot.dtype

    def refill(self, staged: StagedTensors, values: Values) -> None:
        """Put other values in the same tensors."""
        staged.values = values
        for slot in self.arguments.slots:
            tensor = staged.tensors[slot.name]
            array = values[slot.name]
            if tuple(tensor.shape) == array.shape:
                staged.tensors[slot.name] = self.adapter.refill(tensor, array)
            else:  # The shape of what a `Derived` makes may depend on the values.
                strides = slot.strides and layouts.in_the_order_of(slot.strides, array.shape)
                dtype = self.dtype_of(slot)
                staged.tensors[slot.name] = self.adapter.tensor(array, dtype, self.device, strides)

    def upstream(
        self, staged: StagedTensors, request: Request, name: str, info: TensorInfo
    ) -> Tensor:
        """Stage one output's upstream gradient, in the last one's tensor if that fits."""
        if request.example.on_device:
            if name not in staged.upstream:
                drawn = self._device_values(request.example).upstream(name, info.shape, info.dtype)
                staged.upstream[name] = self.upstream_in_layout(request, drawn)
            return staged.upstream[name]
        array = request.upstream(name, info.shape)
        tensor = staged.upstream.get(name)
        if tensor is not None and self.adapter.describe(tensor).shape == info.shape:
            tensor = self.adapter.refill(tensor, array)
        else:
            layout = request.upstream_layout
            strides = layouts.strides(layout, info.shape) if self.under_test else None
            tensor = self.adapter.tensor(array, info.dtype, info.device, strides)
        staged.upstream[name] = tensor
        return tensor

    def upstream_in_layout(self, request: Request, tensor: Tensor) -> Tensor:
        """A contiguous upstream gradient on the device, in the layout that the example gives it."""
        strides = layouts.strides(request.upstream_layout, tuple(tensor.shape))
        if strides is None:
            return tensor
        return require(self.adapter, SupportsLargeTensors).restrided(tensor, strides)

    def load(self, values: Values, request: Request) -> Callable[..., Any]:
        """Set the variables, the mode and every seed. Returns what to call."""
        self.load_variables(values)
        for name, variable in self.variables:
            if name in request.example.frozen and isinstance(variable, FreezableVariable):
                variable.freeze()
        return self.prepared(request)

    def load_variables(self, values: Values, only: Collection[str] | None = None) -> None:
        for name, variable in self.variables:
            if only is not None and name not in only:
                continue
            array = self._values_of(name, values)
            if stored := stored_for(variable, array):
                stored.adapter.load_weight(variable, stored.values, self.dtype, self.device)
            else:
                dtype = self.dtype if array.dtype.kind == "f" else array.dtype.name
                variable.load(np.asarray(array), dtype, self.device)

    def prepared(self, request: Request) -> Callable[..., Any]:
        """Set the mode and every seed, and leave the variables alone. Returns what to call."""
        seed = request.example.seed % SEED_LIMIT
        is_mixed = self.mixed and self.dtype == "fp32"
        for weight in packed_weights(self.modules).values():
            weight.place(self.dtype, self.device)
        for modules in self.modules:
            modules.prepare("autocast" if is_mixed else self.dtype, request.training, seed)
        if request.seeded:
            self.adapter.seed(seed)
        random.seed(seed)
        np.random.seed(seed)
        fn = self._in_mode(request.training)
        if is_mixed:
            fn = require(self.adapter, SupportsTraining).autocast(fn, self.device)
        if self.mode is None or not supports(self.adapter, SupportsCompiling):
            return fn
        key = (self.dtype, request.training)
        if key not in self.compiled:
            tensors = [variable.tensor for _, variable in self.variables]
            self.compiled[key] = self.adapter.compiled(fn, self.mode, tensors)
        return self.compiled[key]

    def _in_mode(self, training: bool) -> Callable[..., Any]:
        if self.takes_mode:
            fn: Callable[..., Any] = partial(self.fn, training=training)
        else:
            fn = self.adapter.in_mode(self.fn, training)
        for modules in self.modules:
            if is_lent_by_call(modules):
                fn = modules.lent_to(fn)
        return partial(self.around, fn) if self.around else fn

    def with_variables(self, tensors: Mapping[str, Tensor]) -> list[tuple[str, Tensor]]:
        """These tensors and the variables', each with its name.

        A name comes twice if a reference has its own variable and also reaches the kernel's.
        """
        return [*tensors.items(), *((name, variable.tensor) for name, variable in self.variables)]

    def sources(self, tensors: Mapping[str, Tensor], request: Request) -> list[tuple[str, Tensor]]:
        """The tensors and variables that the request differentiates with respect to."""
        every = self.with_variables(tensors)
        return [(name, tensor) for name, tensor in every if name in request.sources]

    def forward(
        self,
        fn: Callable[..., Any],
        tensors: Mapping[str, Tensor],
        wanted: Collection[str] = (),
        in_objects: set[str] | None = None,
        values: Values | None = None,
    ) -> dict[str, Any]:
        """Call `fn` on its own copies of what it may overwrite. Name what it returns and writes.

        Args:
            wanted: Places in the arguments to report whether or not it writes to them.
            in_objects: Receives the names of what was found in ordinary objects.
            values: Those that the tensors were staged from, unless they are the timed ones.
        """
        passed = dict(tensors)
        for slot in self.arguments.slots:
            if self._may_overwrite(slot):
                passed[slot.name] = self.adapter.copy(tensors[slot.name])
        returned, written = self.arguments.call(fn, passed, wanted, values)
        if in_objects is not None:
            in_objects.update(written, (leaf.path for leaf in returned if leaf.in_object))
        # Where tensors are immutable, the copy is the tensor itself.
        copies = {
            write_name(name): tensor
            for name, tensor in passed.items()
            if tensor is not tensors[name] or (name in self.arguments.inplace and not returned)
        }
        found = {leaf.path: leaf.value for leaf in returned} | copies | written
        return {name: self._as_real(value) for name, value in found.items()}

    def _may_overwrite(self, slot: Slot) -> bool:
        if slot.name in self.arguments.inplace or slot.name in self.arguments.copied:
            return True
        return slot.in_object and not self.under_test

    def named(self, result: Any) -> dict[str, Any]:
        """The tensors and numbers in what a call returned, by name."""
        return {leaf.path: self._as_real(leaf.value) for leaf in tree.outputs(self.adapter, result)}

    def as_array(self, value: Any) -> Array:
        return self.adapter.to_numpy(value) if self.adapter.is_tensor(value) else as_array(value)

    def as_arrays(self, found: Mapping[str, Any]) -> dict[str, Array]:
        return {name: self.as_array(value) for name, value in found.items()}

    def _as_real(self, value: Any) -> Any:
        return self.adapter.as_real(value) if self.adapter.is_tensor(value) else value

    def record(
        self,
        compute: Callable[[Mapping[str, Tensor]], dict[str, Any]],
        tensors: Mapping[str, Tensor],
        request: Request,
        nested: bool = False,
    ) -> Tape:
        """Record `compute(tensors)`, to be differentiated with respect to the request's sources."""
        sources = self.sources(tensors, request)

        def run(traced: Sequence[Tensor]) -> dict[str, Any]:
            given = {name: tensor for (name, _), tensor in zip(sources, traced, strict=True)}
            return compute({name: given.get(name, tensor) for name, tensor in tensors.items()})

        autograd = require(self.adapter, SupportsAutograd)
        return autograd.record(run, [tensor for _, tensor in sources], nested)

    def with_added_loss(self, loss: Tensor | None) -> Tensor | None:
        """After a call, `loss` plus what the layers add to it, such as Keras's regularizers."""
        for modules in self.modules:
            if adds_loss(modules):
                loss = modules.with_added_loss(loss)
        return loss

    def weight_penalty(self) -> Tensor | None:
        """The part of the added loss that comes from the weights' regularizers."""
        penalties = (modules.weight_penalty() for modules in self.modules if adds_loss(modules))
        terms = [penalty for penalty in penalties if penalty is not None]
        return sum(terms) if terms else None

    def first_call(self, run: Callable[[], T]) -> tuple[T, float]:
        """What `run` returns, and its seconds.

        Compiling keeps the host busy, so this goes by the wall clock on any device.
        """
        results: list[T] = []
        timer = self.adapter.timer(self.device)
        start = time.perf_counter()
        timer(lambda: results.append(run()))  # The timer is used to wait for the device.
        return results[0], time.perf_counter() - start

    def warmed_arguments(self, tensors: Mapping[str, Tensor], request: Request) -> dict[str, Any]:
        """Used copies of the arguments that a first call sets up and a second leaves, by name."""

        def prepare() -> Callable[..., Values]:
            fn = self.prepared(request)
            return lambda *args, **kwargs: self.as_arrays(self.named(fn(*args, **kwargs)))

        floor = FORMATS[request.dtype].floor
        return WarmUp(self.adapter, self.arguments, tensors, prepare, floor).warmed_arguments()


class Execution:
    """One request on one implementation: a forward pass, and a backward pass if it has sources."""

    def __init__(
        self,
        implementation: Implementation,
        staged: StagedTensors,
        request: Request,
        is_loaded: bool = False,
    ) -> None:
        self._implementation = implementation
        self._adapter = implementation.adapter
        self._staged = staged
        self._request = request
        self._outcome = Outcome()
        if is_loaded:
            self._fn = implementation.prepared(request)
        else:
            self._fn = implementation.load(staged.values, request)

    def run(self) -> Outcome:
        if self._request.record:
            tape = self._record_forward()
            self._read_outputs(tape.outputs)
            if self._request.sources:
                self._backward(tape)
        else:
            with self._adapter.no_gradients():
                found = self._timed("forward", partial(self._compute, self._staged.tensors))
            self._read_outputs(found)
        self._note_overwritten()
        return self._outcome

    @property
    def _is_first_call(self) -> bool:
        """Only the kernel's calls on the timed values count as first calls."""
        return self._implementation.under_test and self._request.example.timed_values

    def _timed(self, phase: str, run: Callable[[], T]) -> T:
        if not self._is_first_call:
            return run()
        result, self._outcome.seconds[phase] = self._implementation.first_call(run)
        return result

    def _compute(
        self, tensors: Mapping[str, Tensor], values: Values | None = None
    ) -> dict[str, Any]:
        implementation, request = self._implementation, self._request
        values = values or self._staged.values
        if request.order > 1:
            return self._first_order_gradients(tensors)
        found = request.named(
            implementation.forward(
                self._fn, tensors, request.outputs, self._outcome.in_objects, values
            )
        )
        if request.added_loss and (added := self._added_loss()) is not None:
            found[ADDED_LOSS] = added
        return found

    def _added_loss(self) -> Tensor | None:
        if self._request.weight_penalty:
            return self._implementation.weight_penalty()
        return self._implementation.with_added_loss(None)

    def _first_order_gradients(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """A forward and a backward pass, both differentiable."""
        implementation, request, adapter = self._implementation, self._request, self._adapter
        sources = implementation.sources(tensors, request)

        def compute(traced: Mapping[str, Tensor]) -> dict[str, Any]:
            found = request.named(
                implementation.forward(
                    self._fn, traced, request.outputs, values=self._staged.values
                )
            )
            return {
                name: value
                for name, value in found.items()
                if name in request.outputs or not is_write(name)
            }

        tape = implementation.record(compute, tensors, request, nested=True)
        # An upstream gradient that depends on the output, as a loss's does, so that the
        # backward pass is differentiated with respect to that argument too.
        upstream = {}
        for name, output in tape.outputs.items():
            if name in tape.tracked - request.constant:
                info = adapter.describe(output)
                drawn = adapter.tensor(request.upstream(name, info.shape), info.dtype, info.device)
                upstream[name] = drawn * (1 + output / _OUTPUT_DAMPING)
        gradients = tape.gradients(upstream)
        return {
            gradient_name(name): adapter.as_real(gradient)
            for (name, _), gradient in zip(sources, gradients, strict=True)
            if gradient is not None
        }

    def _record_forward(self) -> Tape:
        implementation, request = self._implementation, self._request
        record = partial(implementation.record, self._compute, self._staged.tensors, request)
        tape = self._timed("forward", record)
        self._outcome.tracked = tape.tracked
        if request.meanwhile is not None:
            # The seed matters only to tensors that are drawn on the device.
            example = replace(request.example, seed=request.example.seed + 1)
            other = implementation.stage(request.meanwhile, example)
            implementation.record(
                partial(self._compute, values=other.values), other.tensors, request
            )
        if request.example.timed_values:
            used = tape.leaves()
            known = {id(tensor) for _, tensor in self._tensors_and_variables()}
            self._outcome.unknown_parameters = [leaf for leaf in used if id(leaf) not in known]
        return tape

    def _read_outputs(self, found: Mapping[str, Any]) -> None:
        implementation, outcome = self._implementation, self._outcome
        counts = {name for name, value in found.items() if type(value) is int}
        outcome.outputs, outcome.changed = split_outputs(
            {name: self._read(value) for name, value in found.items()},
            outcome.in_objects - counts,
            implementation.arguments,
            self._staged.values,
            self._request,
        )
        outcome.tracked = outcome.tracked & outcome.outputs.keys()
        outcome.infos = {
            name: self._adapter.describe(found[name])
            for name in outcome.outputs
            if self._adapter.is_tensor(found[name])
        }
        outcome.tracked -= {n for n, info in outcome.infos.items() if info.dtype in FP8_DTYPES}

    def _backward(self, tape: Tape) -> None:
        implementation, request, outcome = self._implementation, self._request, self._outcome
        sources = implementation.sources(self._staged.tensors, request)
        upstream = {
            name: self._upstream(name, info)
            for name, info in outcome.infos.items()
            if name in outcome.tracked - request.constant and info.dtype in FLOATS
        }
        totals: dict[str, Array] = {}
        if upstream and sources:
            if not self._is_first_call:
                self._sketch_as_they_come(tape, sources, totals)
            gradients = self._timed("backward", partial(tape.gradients, upstream))
            for (name, _), gradient in zip(sources, gradients, strict=True):
                if gradient is not None:
                    self._add_gradient(totals, name, gradient)
        self._note_gradients(totals)
        if implementation.under_test:
            self._note_overwritten_upstream(upstream)

    def _sketch_as_they_come(
        self, tape: Tape, sources: Sequence[tuple[str, Tensor]], totals: dict[str, Array]
    ) -> None:
        """A large model's gradients are then never in memory together."""
        sinks = [
            (tensor, partial(self._add_gradient, totals, name))
            for name, tensor in sources
            if name in self._request.sketches
        ]
        if sinks:
            require(self._adapter, SupportsLargeWeights).divert_gradients(tape, sinks)

    def _add_gradient(self, totals: dict[str, Array], name: str, gradient: Tensor) -> None:
        """Those of one name are added up."""
        if sketch := self._request.sketches.get(name):
            array = sketch.of(require(self._adapter, SupportsLargeTensors), gradient)
        else:
            array = self._read(gradient)
        totals[name] = totals[name] + array if name in totals else array

    def _note_gradients(self, totals: Mapping[str, Array]) -> None:
        """A source that has none gets zeros."""
        outcome = self._outcome
        for name in self._request.sources:
            if name in totals:
                outcome.gradients[name] = totals[name]
            else:
                outcome.missing.add(name)
                outcome.gradients[name] = self._zero_gradient(name)

    def _read(self, value: Any) -> Any:
        """What the outcome holds of a tensor or a number."""
        return self._implementation.as_array(value)

    def _zero_gradient(self, name: str) -> Any:
        if sketch := self._request.sketches.get(name):
            return np.zeros(sketch.size)
        tensors = dict(self._tensors_and_variables())
        return np.zeros(self._adapter.describe(tensors[name]).shape, np.float32)

    def _upstream(self, name: str, info: TensorInfo) -> Tensor:
        return self._implementation.upstream(self._staged, self._request, name, info)

    def _note_overwritten_upstream(self, upstream: Mapping[str, Tensor]) -> None:
        for name, tensor in upstream.items():
            now = self._adapter.to_numpy(tensor)
            sent = rounded(self._request.upstream(name, now.shape), self._outcome.infos[name].dtype)
            if not np.array_equal(now, sent):
                self._outcome.changed[UPSTREAM] = now

    def _note_overwritten(self) -> None:
        request, values = self._request, self._staged.values
        for name, tensor in self._watched_tensors():
            if name in values and (stored := as_stored(values[name])):
                is_copy = stored.values.access is WeightAccess.COPY
                if request.state_only or self._implementation.widens_on_use or not is_copy:
                    continue
            if request.state_only and is_parameter(name):
                continue
            if name in values and (self._implementation.under_test or name not in request.sources):
                now = self._adapter.to_numpy(tensor)
                if has_changed(now, values[name]):
                    self._outcome.changed.setdefault(name, now)

    def _watched_tensors(self) -> list[tuple[str, Tensor]]:
        fixed = {name for name, variable in self._implementation.variables if is_fixed(variable)}
        return [named for named in self._tensors_and_variables() if named[0] not in fixed]

    def _tensors_and_variables(self) -> list[tuple[str, Tensor]]:
        return self._implementation.with_variables(self._staged.tensors)
