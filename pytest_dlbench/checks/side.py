"""Runs one implementation, the kernel or its reference, on an example's values."""

import random
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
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
    Tape,
    Tensor,
    TensorInfo,
    Variable,
)
from pytest_dlbench.checks import layouts, tree
from pytest_dlbench.checks.arguments import UPSTREAM, Arguments
from pytest_dlbench.checks.examples import Example
from pytest_dlbench.checks.precision import rounded
from pytest_dlbench.checks.request import Outcome, Request, Values

T = TypeVar("T")


@dataclass
class Staged:
    """An example's tensors, on the device."""

    values: Values
    tensors: dict[str, Tensor]
    upstream: dict[str, Tensor] = field(default_factory=dict)


@dataclass(frozen=True)
class Side:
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
        with self.context(request.example):
            return self.execute(self.stage(values, request.example), request)

    def context(self, example: Example) -> AbstractContextManager[None]:
        """Only the timed call may compile."""
        timed = self.under_test and example.sizes == self.arguments.timed_sizes
        return (
            nullcontext() if timed and not example.layouts else self.adapter.exploring(self.dtype)
        )

    def stage(self, values: Values, example: Example) -> Staged:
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
        return Staged(values, tensors)

    def refill(self, staged: Staged, values: Values) -> None:
        staged.values = values
        for name, tensor in staged.tensors.items():
            staged.tensors[name] = self.adapter.refill(tensor, values[name])

    def load(self, values: Values, request: Request) -> Callable[..., Any]:
        """Set the variables, the mode and every seed. Returns what to call."""
        for name, variable in self.variables:
            array = values[name] if name in values else self.defaults[name]
            variable.load(
                array, self.dtype if array.dtype.kind == "f" else array.dtype.name, self.device
            )
        return self.prepared(request)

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
        fn = self.adapter.autocast(fn, self.device) if mixed else fn
        if self.mode is None:
            return fn
        if (key := (self.dtype, request.training)) not in self.compiled:
            held = [variable.tensor for _, variable in self.variables]
            self.compiled[key] = self.adapter.compiled(fn, self.mode, held)
        return self.compiled[key]

    def sources(self, tensors: Mapping[str, Tensor], request: Request) -> list[tuple[str, Tensor]]:
        """A name comes twice if a reference has its own variable and also reaches the kernel's."""
        every = [*tensors.items(), *((name, variable.tensor) for name, variable in self.variables)]
        return [(name, tensor) for name, tensor in every if name in request.sources]

    def forward(self, fn: Callable[..., Any], tensors: Mapping[str, Tensor]) -> dict[str, Any]:
        """Call `fn` on its own copies of what it may overwrite, and name what it returns."""
        inplace = self.arguments.inplace
        own = {name: self.adapter.copy(t) if name in inplace else t for name, t in tensors.items()}
        args, kwargs = self.arguments.fill(own)
        found = self.named(fn(*args, **kwargs))
        return found or {f"{name} afterwards": own[name] for name in own if name in inplace}

    def named(self, result: Any) -> dict[str, Any]:
        return {
            f"output{path}": self.adapter.as_real(leaf) if self.adapter.is_tensor(leaf) else leaf
            for path, leaf in tree.leaves(result)
            if self.adapter.is_tensor(leaf) or is_numeric(leaf)
        }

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

        return self.adapter.record(run, [tensor for _, tensor in sources], nested)

    def execute(self, staged: Staged, request: Request) -> Outcome:
        adapter, outcome = self.adapter, Outcome()
        fn = self.load(staged.values, request)

        def compute(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
            if request.order > 1:
                return self._first_order(fn, tensors, request)
            return request.named(self.forward(fn, tensors))

        if request.record:
            record = partial(self.record, compute, staged.tensors, request)
            tape = self._timed(outcome, "forward", request, record)
            found, outcome.tracked = tape.outputs, tape.tracked
            if request.meanwhile is not None:
                self.record(
                    compute, self.stage(request.meanwhile, request.example).tensors, request
                )
            if request.example.timed_values:
                outcome.strangers = self._strangers(tape.leaves(), staged)
        else:
            with adapter.no_gradients():
                found = self._timed(outcome, "forward", request, partial(compute, staged.tensors))
        tensors = {name: leaf for name, leaf in found.items() if adapter.is_tensor(leaf)}
        outcome.infos = {name: adapter.describe(tensor) for name, tensor in tensors.items()}
        outcome.outputs = {
            name: adapter.to_numpy(leaf) if name in tensors else as_array(leaf)
            for name, leaf in found.items()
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

    def _strangers(self, leaves: Sequence[Any], staged: Staged) -> list[Any]:
        known = {id(t) for t in (*staged.tensors.values(), *(v.tensor for _, v in self.variables))}
        return [leaf for leaf in leaves if id(leaf) not in known]

    def upstream(self, staged: Staged, request: Request, name: str, info: TensorInfo) -> Tensor:
        array, held = request.upstream(name, info.shape), staged.upstream.get(name)
        if held is not None and self.adapter.describe(held).shape == info.shape:
            staged.upstream[name] = self.adapter.refill(held, array)
        else:
            strides = (
                layouts.strides(request.upstream_layout, info.shape) if self.under_test else None
            )
            staged.upstream[name] = self.adapter.tensor(array, info.dtype, info.device, strides)
        return staged.upstream[name]

    def _backward(self, tape: Tape, staged: Staged, request: Request, outcome: Outcome) -> None:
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
        tape = self.record(lambda t: request.named(self.forward(fn, t)), tensors, request, True)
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

    def _note_changes(self, staged: Staged, request: Request, outcome: Outcome) -> None:
        held = [*staged.tensors.items(), *((name, v.tensor) for name, v in self.variables)]
        for name, tensor in held:
            if request.state_only and not name.startswith("buffer "):
                continue
            if name in staged.values and (self.under_test or name not in request.sources):
                now, before = self.adapter.to_numpy(tensor), staged.values[name]
                if before.dtype.itemsize > now.dtype.itemsize:
                    continue  # Nudged values, which this dtype rounded on the way in.
                if not (np.array_equal(now, before) or np.array_equal(now, before, equal_nan=True)):
                    outcome.changed[name] = now


def is_numeric(leaf: object) -> bool:
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind in "fiubc"
    return isinstance(leaf, float | int)


def as_array(leaf: Any) -> Array:
    """A copy. Complex numbers become pairs, as a framework's do."""
    array = np.array(leaf)
    return np.stack([array.real, array.imag], axis=-1) if array.dtype.kind == "c" else array
