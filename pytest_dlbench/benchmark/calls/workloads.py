"""A checked function, model or training step as something that the timing engine can run."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, Protocol

from pytest_dlbench.adapter import FLOATS, Tensor
from pytest_dlbench.benchmark import batches
from pytest_dlbench.benchmark.calls.unseen import UnseenArguments
from pytest_dlbench.checks import (
    UPSTREAM,
    Case,
    FirstCalls,
    StagedTensors,
    TrainingStep,
    is_argument_buffer,
)
from pytest_dlbench.timing import Workload

# Steps from the same first weights, which so few cannot take far.
_MOST_STEPS = 8


class Timed(Protocol):
    """One phase of a callable that has been checked. `staged` has the test's own arguments."""

    case: Case
    staged: StagedTensors
    output_bytes: int

    def load(self) -> None:
        """Last of all before timing, since checking a rival may run this code in other ways."""

    def workload(self, unseen: UnseenArguments | None = None) -> Workload:
        """On the timed values, unless `unseen` ones are given."""

    def peak_memory(self, workload: Workload) -> int | None: ...


class TimedPass:
    """The forward or the backward pass of a callable, on the tensors in `staged`."""

    def __init__(self, case: Case, first: FirstCalls, phase: str, staged: StagedTensors) -> None:
        self.case = case
        self.staged = staged
        self.output_bytes = sum(info.nbytes for info in first.infos.values())
        self._first = first
        self._adapter = case.adapter
        self._kernel = case.kernel
        self._arguments = case.arguments
        self._is_backward = phase == "backward"
        self._request = first.timed_request(case.timed, phase)
        self._warmed_arguments: dict[str, Any] = {}
        # A module that is an argument may be a cache, whose buffers move on with every call.
        self._moving_buffers = set(filter(is_argument_buffer, first.overwritten))
        self._differentiable_outputs = {
            name: info
            for name, info in first.infos.items()
            if info.dtype in FLOATS and name not in self._request.constant
        }
        if self._is_backward:
            for name, info in self._differentiable_outputs.items():
                case.kernel.upstream(staged, self._request, name, info)

    def load(self) -> None:
        self._fn = self._kernel.load(self.staged.values, self._request)
        # The backward pass's forward passes, which do any setting up, are off the clock.
        if not self._is_backward:
            tensors = self.staged.tensors
            self._warmed_arguments = self._kernel.warmed_arguments(tensors, self._request)
        self._overwritten = self._first.overwritten_in_use(self._warmed_arguments)

    def workload(self, unseen: UnseenArguments | None = None) -> Workload:
        calls = self._calls(unseen)
        if self._is_backward or not self._moving_buffers:
            return calls

        def from_the_start(count: int) -> AbstractContextManager[Callable[[], object]]:
            self._kernel.load_variables(self.staged.values, self._moving_buffers)
            return calls.batch(count)

        return Workload(from_the_start, 1)

    def peak_memory(self, workload: Workload) -> int | None:
        """Arguments and variables, plus the most that a call adds. Backward counts its forward."""
        device = self.case.cell.device
        return batches.peak_memory(self._adapter, device, self._held_bytes(), workload)

    def _calls(self, unseen: UnseenArguments | None) -> Workload:
        changes = self._arguments.changed - self._warmed_arguments.keys()
        changes |= self._overwritten & self.staged.tensors.keys()
        if not (unseen or self._is_backward or changes):
            return Workload(self._repeated)
        set_up = self._backward_passes if self._is_backward else self._on_copies

        def batch(count: int) -> AbstractContextManager[Callable[[], object]]:
            return set_up(unseen.take(count) if unseen else [self.staged] * count)

        output_bytes = sum(info.nbytes for info in self._differentiable_outputs.values())
        most_calls = batches.most_calls_with_own_tensors(self._held_bytes() + output_bytes)
        return Workload(batch, most_calls)

    def _held_bytes(self) -> int:
        variables = (variable.tensor for _, variable in self._kernel.variables)
        held = (*self.staged.tensors.values(), *self.staged.upstream.values(), *variables)
        return batches.bytes_of(self._adapter, held) + packed_bytes(self.case)

    @contextmanager
    def _repeated(self, calls: int) -> Iterator[Callable[[], object]]:
        args, kwargs = self._arguments.fill(self.staged.tensors, self._warmed_arguments)
        with self._adapter.no_gradients():
            yield batches.repeated(self._fn, calls, args, kwargs)

    @contextmanager
    def _on_copies(self, calls: list[StagedTensors]) -> Iterator[Callable[[], object]]:
        with self._adapter.no_gradients():
            arguments = [
                self._arguments.fill(self._with_copies(staged.tensors), self._warmed_arguments)
                for staged in calls
            ]
            yield batches.one_after_another(self._fn, arguments)

    def _with_copies(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Without copies, an in-place kernel would soon be timed on infinities or zeros."""
        return {
            name: self._adapter.copy(tensor) if name in self._overwritten else tensor
            for name, tensor in tensors.items()
        }

    @contextmanager
    def _backward_passes(self, calls: list[StagedTensors]) -> Iterator[Callable[[], object]]:
        """Each gets a forward pass of its own: a graph may free or reuse what it saved."""

        def forward(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
            return self._kernel.forward(self._fn, self._with_copies(tensors))

        passes = []
        for staged in calls:
            tape = self._kernel.record(forward, staged.tensors, self._request)
            upstream = {name: staged.upstream[name] for name in self._differentiable_outputs}
            if UPSTREAM in self._overwritten:
                upstream = {name: self._adapter.copy(tensor) for name, tensor in upstream.items()}
            passes.append((tape.gradients, upstream))
        yield batches.backward_passes(passes)


class TimedStep:
    """The `train` phase."""

    output_bytes = 0  # A step returns only its loss.

    def __init__(self, step: TrainingStep) -> None:
        self._step = step
        self.case = step.case
        self.staged = StagedTensors(self.case.values(self.case.timed), step.tensors)

    def load(self) -> None:
        self._step.rewind()

    def workload(self, unseen: UnseenArguments | None = None) -> Workload:
        return Workload(partial(self._steps_on, unseen) if unseen else self._steps, _MOST_STEPS)

    def peak_memory(self, workload: Workload) -> int | None:
        """Arguments, variables and the optimizer's state, plus the most that a step adds."""
        case = self.case
        variables = (variable.tensor for _, variable in case.kernel.variables)
        tensors = (*variables, *self._step.trainer.state(), *self._step.tensors.values())
        held = batches.bytes_of(case.adapter, tensors) + packed_bytes(case)
        # The workload also puts the weights back, which is no part of a step.
        step_alone = Workload(lambda _: nullcontext(self._step.run))
        return batches.peak_memory(case.adapter, case.cell.device, held, step_alone)

    @contextmanager
    def _steps(self, calls: int) -> Iterator[Callable[[], object]]:
        self._step.rewind()
        yield batches.repeated(self._step.run, calls)

    @contextmanager
    def _steps_on(self, unseen: UnseenArguments, calls: int) -> Iterator[Callable[[], object]]:
        step = partial(self._step.trainer.step, self._step.labels_on_device())
        arguments = [
            self.case.arguments.fill(staged.tensors, self._step.warmed_arguments)
            for staged in unseen.take(calls)
        ]
        self._step.rewind()
        yield batches.one_after_another(step, arguments)


def packed_bytes(case: Case) -> int:
    return sum(weight.nbytes for weight in case.packed.values())
