"""A checked kernel as something that the timing engine can run."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from itertools import repeat
from typing import Any

from pytest_dlbench.adapter import FLOATS, Adapter, SupportsMemory, supports
from pytest_dlbench.benchmark.calls.unseen import Unseen
from pytest_dlbench.checks.case import Case
from pytest_dlbench.checks.first_call import FirstCalls
from pytest_dlbench.checks.implementation import StagedTensors
from pytest_dlbench.checks.step import Step
from pytest_dlbench.checks.tensor_names import UPSTREAM, is_argument_buffer
from pytest_dlbench.timing import Workload, memory_growth

# Calls that each need their own tensors or graph are batched only this far, so that what they
# work on stays about as warm as in a plain loop.
_BATCH_BYTES = 2**22
_BATCH_CALLS = 256
# Steps from the same first weights, which so few cannot take far.
_BATCH_STEPS = 8


class Timed:
    """One phase of the kernel, on the timed values, or on `unseen` ones once that is set."""

    def __init__(self, case: Case, first: FirstCalls, phase: str) -> None:
        self.case = case
        self.unseen: Unseen | None = None
        self._adapter, self._kernel, self._device = case.adapter, case.kernel, case.cell.device
        self._arguments, self._backward = case.arguments, phase == "backward"
        self._request = first.timed_request(case.timed, phase)
        self._overwritten = first.overwritten | case.arguments.inplace
        self._written = first.written
        self._memos: dict[str, Any] = {}
        # A module that is an argument may be a cache, whose buffers move on with every call.
        self._moving = {name for name in first.overwritten if is_argument_buffer(name)}
        self.staged = case.kernel.stage(case.values(case.timed), case.timed)
        self.output_bytes = sum(info.nbytes for info in first.infos.values())
        self._outputs = {
            name: info
            for name, info in first.infos.items()
            if info.dtype in FLOATS and name not in self._request.constant
        }
        if self._backward:
            for name, info in self._outputs.items():
                case.kernel.upstream(self.staged, self._request, name, info)

    def load(self) -> None:
        """Last of all before timing, since checking a rival may run this code in other ways."""
        self._fn = self._kernel.load(self.staged.values, self._request)
        if self._backward:
            return  # Its forward passes, which do any setting up, are off the clock.
        self._memos = self._kernel.warmed_arguments(self.staged.tensors, self._request)
        if self._memos and self._arguments.changed <= self._memos.keys():
            owner = self._arguments.owner
            self._overwritten = {name for name in self._written if owner(name) not in self._memos}

    def workload(self) -> Workload:
        return self.workload_on(self.unseen)

    def workload_on(self, unseen: Unseen | None) -> Workload:
        calls = self._calls_on(unseen)
        if self._backward or not self._moving:
            return calls

        def from_the_start(count: int) -> AbstractContextManager[Callable[[], object]]:
            self._kernel.load_variables(self.staged.values, self._moving)
            return calls.batch(count)

        return Workload(from_the_start, 1)

    def _calls_on(self, unseen: Unseen | None) -> Workload:
        changes = self._arguments.changed - self._memos.keys()
        changes |= self._overwritten & self.staged.tensors.keys()
        if not (unseen or self._backward or changes):
            return Workload(self._repeated)
        each = self._held_bytes() + sum(info.nbytes for info in self._outputs.values())
        calls = max(1, min(_BATCH_CALLS, _BATCH_BYTES // max(each, 1)))
        batch = self._backward_passes if self._backward else self._on_copies
        return Workload(lambda count: batch(_for_each_call(self.staged, unseen, count)), calls)

    def peak_memory(self) -> int | None:
        """Arguments and variables, plus the most that a call adds. Backward counts its forward."""
        return peak(self._adapter, self._device, self._held_bytes(), self.workload())

    def _held_bytes(self) -> int:
        variables = (variable.tensor for _, variable in self._kernel.variables)
        held = (*self.staged.tensors.values(), *self.staged.upstream.values(), *variables)
        return sum(self._adapter.describe(tensor).nbytes for tensor in held)

    @contextmanager
    def _repeated(self, calls: int) -> Iterator[Callable[[], object]]:
        positional, kwargs = self._arguments.fill(self.staged.tensors, self._memos)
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
    def _on_copies(self, calls: list[StagedTensors]) -> Iterator[Callable[[], object]]:
        fn = self._fn

        def run() -> object:
            for args, kwargs in prepared:
                result = fn(*args, **kwargs)
            return result

        with self._adapter.no_gradients():
            prepared = [
                self._arguments.fill(self._fresh(staged.tensors), self._memos) for staged in calls
            ]
            yield run

    def _fresh(self, tensors: Mapping[str, Any]) -> dict[str, Any]:
        """Without copies, an in-place kernel would soon be timed on infinities or zeros."""
        return {
            name: self._adapter.copy(tensor) if name in self._overwritten else tensor
            for name, tensor in tensors.items()
        }

    @contextmanager
    def _backward_passes(self, calls: list[StagedTensors]) -> Iterator[Callable[[], object]]:
        """Each gets a forward pass of its own: a graph may free or reuse what it saved."""
        adapter, kernel, prepared = self._adapter, self._kernel, []

        def compute(tensors: Mapping[str, Any]) -> dict[str, Any]:
            return kernel.forward(self._fn, self._fresh(tensors))

        for staged in calls:
            tape = kernel.record(compute, staged.tensors, self._request)
            upstream = {name: staged.upstream[name] for name in self._outputs}
            if UPSTREAM in self._overwritten:
                upstream = {name: adapter.copy(tensor) for name, tensor in upstream.items()}
            prepared.append((tape.gradients, upstream))

        def run() -> object:
            for gradients, upstream in prepared[:-1]:
                gradients(upstream)
            return tape.gradients(prepared[-1][1])

        yield run


class TimedStep:
    """The `train` phase."""

    def __init__(self, step: Step) -> None:
        self.output_bytes = 0  # A step returns only its loss.
        self._step, self.case = step, step.case
        self.staged = StagedTensors(self.case.values(self.case.timed), step.tensors)
        self.unseen: Unseen | None = None

    def load(self) -> None:
        self._step.rewind()

    def workload(self) -> Workload:
        return self.workload_on(self.unseen)

    def workload_on(self, unseen: Unseen | None) -> Workload:
        return Workload(partial(self._steps_on, unseen) if unseen else self._steps, _BATCH_STEPS)

    def peak_memory(self) -> int | None:
        """Arguments, variables and the optimizer's state, plus the most that a step adds."""
        case, adapter = self.case, self.case.adapter
        variables = (variable.tensor for _, variable in case.kernel.variables)
        every = (*variables, *self._step.trainer.state(), *self._step.tensors.values())
        held = sum(adapter.describe(tensor).nbytes for tensor in every)
        # Putting the weights back is no part of a step.
        alone = Workload(lambda _: nullcontext(self._step.run))
        return peak(adapter, case.cell.device, held, alone)

    @contextmanager
    def _steps(self, calls: int) -> Iterator[Callable[[], object]]:
        step = self._step.run

        def run() -> object:
            for _ in repeat(None, calls - 1):
                step()
            return step()

        self._step.rewind()
        yield run

    @contextmanager
    def _steps_on(self, unseen: Unseen, calls: int) -> Iterator[Callable[[], object]]:
        adapter, step = self.case.adapter, self._step.trainer.step
        labels = {
            name: None if drawn is None else adapter.tensor(drawn, "int64", self.case.cell.device)
            for name, drawn in self._step.labels.items()
        }
        prepared = [
            self.case.arguments.fill(staged.tensors, self._step.warmed_arguments)
            for staged in unseen.take(calls)
        ]

        def run() -> object:
            for args, kwargs in prepared:
                loss = step(labels, *args, **kwargs)
            return loss

        self._step.rewind()
        yield run


def _for_each_call(staged: StagedTensors, unseen: Unseen | None, calls: int) -> list[StagedTensors]:
    return unseen.take(calls) if unseen else [staged] * calls


def peak(adapter: Adapter, device: str, held: int, workload: Workload) -> int | None:
    """The bytes that are `held`, plus the most that one call adds."""
    if not supports(adapter, SupportsMemory):
        return None
    timer, kept = adapter.timer(device), []

    def call() -> None:
        with workload.batch(1) as run:
            timer(lambda: kept.append(run()))

    added = memory_growth(call) if device == "cpu" else adapter.device_memory(device, call)
    return None if added is None else held + added
