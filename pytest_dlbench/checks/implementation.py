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
    WeightValues,
    adds_loss,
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
from pytest_dlbench.checks.execution import Execution
from pytest_dlbench.checks.outputs import as_array
from pytest_dlbench.checks.precision import FORMATS
from pytest_dlbench.checks.request import Outcome, Request, Values
from pytest_dlbench.checks.stored_weights import stored_for
from pytest_dlbench.checks.tensor_names import (
    write_name,
)
from pytest_dlbench.quantisation import packed_weights

T = TypeVar("T")

# The generators of Python, NumPy and the frameworks all accept a seed below this.
SEED_LIMIT = 2**32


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
        reports_first_call: Whether that call's time is a figure, so nothing may be added to it.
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
    reports_first_call: bool = True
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
