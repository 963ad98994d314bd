"""Runs one implementation, the kernel or its reference, on an example's values."""

import random
import time
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import numpy as np

from pytest_dlbench.adapter import (
    FLOATS,
    Adapter,
    Array,
    Modules,
    SupportsAutograd,
    SupportsCompiling,
    SupportsTraining,
    Tape,
    Tensor,
    TensorInfo,
    Variable,
    adds_loss,
    require,
    supports,
)
from pytest_dlbench.checks import layouts
from pytest_dlbench.checks.arguments import Arguments, tree
from pytest_dlbench.checks.examples import Example
from pytest_dlbench.checks.precision import rounded
from pytest_dlbench.checks.request import Outcome, Request, Values
from pytest_dlbench.checks.tensor_names import (
    ADDED_LOSS,
    UPSTREAM,
    is_parameter,
    is_write,
    write_name,
    written_path,
)

T = TypeVar("T")


@dataclass
class StagedTensors:
    """An example's tensors, on the device."""

    values: Values
    tensors: dict[str, Tensor]
    upstream: dict[str, Tensor] = field(default_factory=dict)


@dataclass(frozen=True)
class Implementation:
    """A callable at one dtype.

    Attributes:
        variables: Under the names that values go by. `defaults` serves those that have no value.
        under_test: The kernel as it is timed. It alone sees unusual layouts.
        mixed: Whether fp32 stands for mixed precision.
        mode: What to compile it with.
    """

    adapter: Adapter
    device: str
    arguments: Arguments
    fn: Callable[..., Any]
    modules: Sequence[Modules]
    variables: Sequence[tuple[str, Variable]]
    defaults: Values
    dtype: str
    under_test: bool = False
    takes_mode: bool = False
    mixed: bool = False
    mode: str | None = None
    compiled: dict[Hashable, Callable[..., Any]] = field(default_factory=dict, repr=False)

    def run(self, values: Values, request: Request) -> Outcome:
        arguments = self.arguments
        changed = set(arguments.changed)
        try:
            with self.context(request.example):
                return self.execute(self.stage(values, request.example), request)
        except Exception as error:
            # Either cause is known only once a call has shown it, and copies remove both.
            inside = {slot.name for slot in arguments.slots if slot.in_object}
            if "in-place" in str(error) and not inside <= arguments.copied:
                arguments.copied |= inside  # Autograd refuses a write to what it differentiates.
            elif arguments.changed == changed:  # If not, an object was put back while still in use.
                raise
        return self.run(values, request)

    def context(self, example: Example) -> AbstractContextManager[None]:
        """Only the timed call may compile."""
        timed = self.under_test and example.sizes == self.arguments.timed_sizes
        if timed and not (example.layouts or example.evaluation):
            return nullcontext()
        return self.adapter.exploring(self.dtype)

    def stage(self, values: Values, example: Example) -> StagedTensors:
        tensors = {}
        for slot in self.arguments.slots:
            array, strides = values[slot.name], None
            if self.under_test and self.adapter.has_strides:
                moved = example.layouts.get(slot.name)
                kept = None if moved else slot.strides
                strides = kept or layouts.strides(moved or slot.layout, array.shape)
            widened = slot.floating and self.dtype == "fp64"
            dtype = self.dtype if widened else slot.dtype or self.dtype
            tensors[slot.name] = self.adapter.tensor(array, dtype, self.device, strides)
        return StagedTensors(values, tensors)

    def refill(self, staged: StagedTensors, values: Values) -> None:
        staged.values = values
        for name, tensor in staged.tensors.items():
            staged.tensors[name] = self.adapter.refill(tensor, values[name])

    def load(self, values: Values, request: Request) -> Callable[..., Any]:
        """Set the variables, the mode and every seed. Returns what to call."""
        self.load_variables(values)
        return self.prepared(request)

    def load_variables(self, values: Values, only: Collection[str] | None = None) -> None:
        for name, variable in self.variables:
            if only is None or name in only:
                array = values[name] if name in values else self.defaults[name]
                dtype = self.dtype if array.dtype.kind == "f" else array.dtype.name
                variable.load(array, dtype, self.device)

    def prepared(self, request: Request) -> Callable[..., Any]:
        """The same, with the variables left as they are."""
        seed, mixed = request.example.seed % 2**32, self.mixed and self.dtype == "fp32"
        for modules in self.modules:
            modules.prepare("autocast" if mixed else self.dtype, request.training, seed)
        if request.seeded:
            self.adapter.seed(seed)
        random.seed(seed)
        np.random.seed(seed)
        if self.takes_mode:
            fn: Callable[..., Any] = partial(self.fn, training=request.training)
        else:
            fn = self.adapter.in_mode(self.fn, request.training)
        if mixed:
            fn = require(self.adapter, SupportsTraining).autocast(fn, self.device)
        if self.mode is None or not supports(self.adapter, SupportsCompiling):
            return fn
        if (key := (self.dtype, request.training)) not in self.compiled:
            held = [variable.tensor for _, variable in self.variables]
            self.compiled[key] = self.adapter.compiled(fn, self.mode, held)
        return self.compiled[key]

    def sources(self, tensors: Mapping[str, Tensor], request: Request) -> list[tuple[str, Tensor]]:
        """A name comes twice if a reference has its own variable and also reaches the kernel's."""
        every = [*tensors.items(), *((name, variable.tensor) for name, variable in self.variables)]
        return [(name, tensor) for name, tensor in every if name in request.sources]

    def forward(
        self,
        fn: Callable[..., Any],
        tensors: Mapping[str, Tensor],
        wanted: Collection[str] = (),
        in_objects: set[str] | None = None,
    ) -> dict[str, Any]:
        """Call `fn` on its own copies of what it may overwrite. Name what it returns and writes.

        Args:
            wanted: Places in the arguments to report whether or not it writes to them.
            in_objects: Receives the names of what was found in ordinary objects.
        """
        arguments, own = self.arguments, dict(tensors)
        for slot in arguments.slots:
            may_write = slot.name in arguments.copied or (slot.in_object and not self.under_test)
            if may_write or slot.name in arguments.inplace:
                own[slot.name] = self.adapter.copy(tensors[slot.name])
        returned, written = arguments.call(fn, own, wanted)
        if in_objects is not None:
            in_objects.update(written, (leaf.path for leaf in returned if leaf.in_object))
        copies = {
            write_name(name): tensor
            for name, tensor in own.items()
            if tensor is not tensors[name] or (name in arguments.inplace and not returned)
        }
        found = {leaf.path: leaf.value for leaf in returned} | copies | written
        return {name: self._as_real(value) for name, value in found.items()}

    def named(self, result: Any) -> dict[str, Any]:
        return {leaf.path: self._as_real(leaf.value) for leaf in tree.outputs(self.adapter, result)}

    def warmed_arguments(self, tensors: Mapping[str, Tensor], request: Request) -> dict[str, Any]:
        """Used copies of the arguments that a first call sets up and a second leaves, by name."""
        from pytest_dlbench.checks.arguments import warm_up

        return warm_up.warmed(self, tensors, request)

    def with_added_loss(self, loss: Tensor | None) -> Tensor | None:
        """After a call, `loss` plus what the layers add to it, such as Keras's regularizers."""
        for modules in self.modules:
            if adds_loss(modules):
                loss = modules.with_added_loss(loss)
        return loss

    def _added_loss(self, request: Request) -> Tensor | None:
        if not request.weight_penalty:
            return self.with_added_loss(None)
        every = (m.weight_penalty() for m in self.modules if adds_loss(m))
        terms = [term for term in every if term is not None]
        return sum(terms) if terms else None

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

    def execute(self, staged: StagedTensors, request: Request) -> Outcome:
        adapter, outcome = self.adapter, Outcome()
        fn = self.load(staged.values, request)

        def compute(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
            if request.order > 1:
                return self._first_order(fn, tensors, request)
            found = request.named(self.forward(fn, tensors, request.outputs, outcome.in_objects))
            if request.added_loss and (added := self._added_loss(request)) is not None:
                found[ADDED_LOSS] = added
            return found

        if request.record:
            record = partial(self.record, compute, staged.tensors, request)
            tape = self._timed(outcome, "forward", request, record)
            found, outcome.tracked = tape.outputs, tape.tracked
            if request.meanwhile is not None:
                self.record(
                    compute, self.stage(request.meanwhile, request.example).tensors, request
                )
            if request.example.timed_values:
                outcome.unknown_parameters = self._unknown_parameters(tape.leaves(), staged)
        else:
            with adapter.no_gradients():
                found = self._timed(outcome, "forward", request, partial(compute, staged.tensors))
        arrays = {
            name: adapter.to_numpy(leaf) if adapter.is_tensor(leaf) else as_array(leaf)
            for name, leaf in found.items()
        }
        replaced = outcome.in_objects - {name for name in found if type(found[name]) is int}
        outcome.outputs, outcome.changed = sorted_out(
            arrays, replaced, self.arguments, staged.values, request
        )
        outcome.tracked = outcome.tracked & outcome.outputs.keys()
        outcome.infos = {
            name: adapter.describe(found[name])
            for name in outcome.outputs
            if adapter.is_tensor(found[name])
        }
        if request.sources:
            self._backward(tape, staged, request, outcome)
        self._note_changes(staged, request, outcome)
        return outcome

    def _timed(self, outcome: Outcome, phase: str, request: Request, run: Callable[[], T]) -> T:
        if not (self.under_test and request.example.timed_values):
            return run()
        result, outcome.seconds[phase] = self.first_call(run)
        return result

    def first_call(self, run: Callable[[], T]) -> tuple[T, float]:
        """Compiling keeps the host busy, so this goes by the wall clock on any device."""
        results: list[T] = []
        timer, start = self.adapter.timer(self.device), time.perf_counter()
        timer(lambda: results.append(run()))
        return results[0], time.perf_counter() - start

    def _unknown_parameters(self, leaves: Sequence[Any], staged: StagedTensors) -> list[Any]:
        known = {id(t) for t in (*staged.tensors.values(), *(v.tensor for _, v in self.variables))}
        return [leaf for leaf in leaves if id(leaf) not in known]

    def upstream(
        self, staged: StagedTensors, request: Request, name: str, info: TensorInfo
    ) -> Tensor:
        array, held = request.upstream(name, info.shape), staged.upstream.get(name)
        if held is not None and self.adapter.describe(held).shape == info.shape:
            staged.upstream[name] = self.adapter.refill(held, array)
        else:
            strides = (
                layouts.strides(request.upstream_layout, info.shape) if self.under_test else None
            )
            staged.upstream[name] = self.adapter.tensor(array, info.dtype, info.device, strides)
        return staged.upstream[name]

    def _backward(
        self, tape: Tape, staged: StagedTensors, request: Request, outcome: Outcome
    ) -> None:
        sources = self.sources(staged.tensors, request)
        upstream = {
            name: self.upstream(staged, request, name, info)
            for name, info in outcome.infos.items()
            if name in outcome.tracked - request.constant and info.dtype in FLOATS
        }
        found: Sequence[Tensor | None] = []
        if upstream and sources:
            found = self._timed(outcome, "backward", request, partial(tape.gradients, upstream))
        for (name, _), gradient in zip(sources, found, strict=False):
            if gradient is not None:
                array = self.adapter.to_numpy(gradient)
                earlier = outcome.gradients.get(name)
                outcome.gradients[name] = array if earlier is None else earlier + array
        outcome.missing = set(request.sources) - set(outcome.gradients)
        outcome.gradients = {
            name: np.zeros(staged.values[name].shape, np.float32)
            if name in outcome.missing
            else outcome.gradients[name]
            for name in request.sources
        }
        if self.under_test:
            for name, tensor in upstream.items():
                now = self.adapter.to_numpy(tensor)
                sent = rounded(request.upstream(name, now.shape), outcome.infos[name].dtype)
                if not np.array_equal(now, sent):
                    outcome.changed[UPSTREAM] = now

    def _first_order(
        self, fn: Callable[..., Any], tensors: Mapping[str, Tensor], request: Request
    ) -> dict[str, Tensor]:
        adapter, sources = self.adapter, self.sources(tensors, request)

        def compute(traced: Mapping[str, Tensor]) -> dict[str, Any]:
            found = request.named(self.forward(fn, traced, request.outputs))
            return {n: y for n, y in found.items() if n in request.outputs or not is_write(n)}

        tape = self.record(compute, tensors, request, True)
        # An upstream gradient that depends on the output, as a loss's does, so that the
        # backward pass is differentiated with respect to that argument too.
        upstream = {}
        for name, output in tape.outputs.items():
            if name in tape.tracked - request.constant:
                info = adapter.describe(output)
                array = request.upstream(name, info.shape)
                upstream[name] = adapter.tensor(array, info.dtype, info.device) * (1 + output / 4)
        gradients = tape.gradients(upstream)
        return {
            f"gradient of {name}": adapter.as_real(gradient)
            for (name, _), gradient in zip(sources, gradients, strict=True)
            if gradient is not None
        }

    def _note_changes(self, staged: StagedTensors, request: Request, outcome: Outcome) -> None:
        held = [*staged.tensors.items(), *((name, v.tensor) for name, v in self.variables)]
        for name, tensor in held:
            if request.state_only and is_parameter(name):
                continue
            if name in staged.values and (self.under_test or name not in request.sources):
                now = self.adapter.to_numpy(tensor)
                if _differs(now, staged.values[name]):
                    outcome.changed.setdefault(name, now)


def sorted_out(
    arrays: Mapping[str, Array],
    replaced: Collection[str],
    arguments: Arguments,
    values: Values,
    request: Request,
) -> tuple[dict[str, Array], dict[str, Array]]:
    """A call's outputs, which gradients flow back from, and the other changes that it made.

    A tensor that the kernel puts into an object is an output. One in an argument that is declared
    to be overwritten may be scratch, so that is an output only if nothing is returned.

    Args:
        replaced: The tensors that the call put into objects, as against overwriting them.
    """
    returns_nothing = all(map(is_write, arrays))
    outputs, changed = {}, {}
    for name, array in arrays.items():
        path = written_path(name)
        if request.outputs:
            is_output = name in request.outputs
        elif arguments.is_declared(path):
            is_output = returns_nothing
        else:
            is_output = name in replaced
        if is_output or not is_write(name):
            outputs[name] = array
        elif path not in values or _differs(array, values[path]):
            changed[path] = array
    return outputs, changed


def _differs(now: Array, before: Array) -> bool:
    if before.dtype.kind == "c":
        before = as_array(before)
        now = as_array(now)
    if now.shape == before.shape and now.dtype.kind == "f" and before.itemsize > now.itemsize:
        return False  # Nudged values, which this dtype rounded on the way in.
    return not (np.array_equal(now, before) or np.array_equal(now, before, equal_nan=True))


def as_array(leaf: Any) -> Array:
    """A copy. Complex numbers become pairs, as a framework's do."""
    array = np.array(leaf)
    return np.stack([array.real, array.imag], axis=-1) if array.dtype.kind == "c" else array
