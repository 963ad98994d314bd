"""A checked kernel as something that the timing engine can run."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import repeat
from typing import Any

from pytest_dlbench.adapter import FLOATS
from pytest_dlbench.checks.arguments import UPSTREAM
from pytest_dlbench.checks.gate import Gate
from pytest_dlbench.timing import memory
from pytest_dlbench.timing.engine import Workload

# Calls that each need their own tensors or graph are batched only this far, so that what they
# work on stays about as warm as in a plain loop.
_BATCH_BYTES = 2**22
_BATCH_CALLS = 256


class Timed:
    """One phase of the kernel, on the timed values."""

    def __init__(self, gate: Gate, phase: str) -> None:
        case = gate.case
        self._adapter, self._kernel, self._device = case.adapter, case.kernel, case.cell.device
        self._arguments, self._backward = case.arguments, phase == "backward"
        self._request = gate.first.timed_request(case.timed, phase)
        self._overwritten = gate.first.overwritten | case.arguments.inplace
        self.staged = case.kernel.stage(case.values(case.timed), case.timed)
        self._fn = case.kernel.load(self.staged.values, self._request)
        self._outputs = {
            name: info
            for name, info in gate.first.infos.items()
            if info.dtype in FLOATS and name not in self._request.constant
        }
        if self._backward:
            for name, info in self._outputs.items():
                case.kernel.upstream(self.staged, self._request, name, info)

    def workload(self) -> Workload:
        if not (self._backward or self._overwritten & self.staged.tensors.keys()):
            return Workload(self._repeated)
        each = self._held_bytes() + sum(info.nbytes for info in self._outputs.values())
        calls = max(1, min(_BATCH_CALLS, _BATCH_BYTES // max(each, 1)))
        return Workload(self._backward_passes if self._backward else self._on_copies, calls)

    def peak_memory(self) -> int:
        """Arguments and variables, plus the most that a call adds. Backward counts its forward."""
        timer, kept = self._adapter.timer(self._device), []

        def call() -> None:
            with self.workload().batch(1) as run:
                timer(lambda: kept.append(run()))

        on_host = self._device == "cpu"
        added = memory.growth(call) if on_host else self._adapter.device_memory(self._device, call)
        return self._held_bytes() + added

    def _held_bytes(self) -> int:
        variables = (variable.tensor for _, variable in self._kernel.variables)
        held = (*self.staged.tensors.values(), *self.staged.upstream.values(), *variables)
        return sum(self._adapter.describe(tensor).nbytes for tensor in held)

    @contextmanager
    def _repeated(self, calls: int) -> Iterator[Callable[[], object]]:
        positional, kwargs = self._arguments.fill(self.staged.tensors)
        fn, args = self._fn, tuple(positional)

        def run() -> object:
            for _ in repeat(None, calls - 1):
                fn(*args, **kwargs)
            return fn(*args, **kwargs)

        def run_positional() -> object:
            # Passing even an empty dict of keywords adds a few percent to a call of 5 µs.
            for _ in repeat(None, calls - 1):
                fn(*args)
            return fn(*args)

        with self._adapter.no_gradients():
            yield run if kwargs else run_positional

    @contextmanager
    def _on_copies(self, calls: int) -> Iterator[Callable[[], object]]:
        fn = self._fn

        def run() -> None:
            for args, kwargs in prepared:
                fn(*args, **kwargs)

        with self._adapter.no_gradients():
            prepared = [self._arguments.fill(self._fresh()) for _ in range(calls)]
            yield run

    def _fresh(self) -> dict[str, Any]:
        """Without copies, an in-place kernel would soon be timed on infinities or zeros."""
        return {
            name: self._adapter.copy(tensor) if name in self._overwritten else tensor
            for name, tensor in self.staged.tensors.items()
        }

    @contextmanager
    def _backward_passes(self, calls: int) -> Iterator[Callable[[], object]]:
        """Each gets a forward pass of its own: a graph may free or reuse what it saved."""
        adapter, prepared = self._adapter, []
        sources = [tensor for _, tensor in self._kernel.sources(self.staged.tensors, self._request)]
        for _ in range(calls):
            with adapter.recording(sources) as tape:
                found = self._kernel.forward(self._fn, self._fresh())
            upstream = [self.staged.upstream[name] for name in self._outputs]
            if UPSTREAM in self._overwritten:
                upstream = [adapter.copy(tensor) for tensor in upstream]
            prepared.append((tape.gradients, [found[name] for name in self._outputs], upstream))

        def run() -> None:
            for gradients, outputs, upstream in prepared:
                gradients(outputs, sources, upstream)

        yield run
