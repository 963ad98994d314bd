"""Runs a kernel in memory that shows its misuse: NaN where nothing is written, and guard zones."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from pytest_dlbench.adapter import (
    INTEGER_FILLERS,
    Array,
    Guarding,
    MemoryWatch,
    Overrun,
    SupportsMemoryGuards,
    Tensor,
    TensorInfo,
    is_out_of_memory,
)
from pytest_dlbench.checks.execution import Execution
from pytest_dlbench.checks.faults import Fault, MemoryFault, summary
from pytest_dlbench.checks.implementation import Implementation, StagedTensors
from pytest_dlbench.checks.outputs import has_changed
from pytest_dlbench.checks.request import Evaluator, Outcome, Request, Values
from pytest_dlbench.checks.tensor_names import UPSTREAM, is_write, written_path

T = TypeVar("T")

_ARGUMENTS_ONLY = Guarding(sees_allocations=False, around_allocations=False)
_UNGUARDED = replace(_ARGUMENTS_ONLY, around_arguments=False)
# Some correct code cannot run under all the guards, such as an `out=` that has to grow. It gets
# the first of these that it can run under. Each comes with what it leaves out.
_LEVELS = (
    (Guarding(), ""),
    (Guarding(around_allocations=False), "guard zones around what it allocates"),
    (_ARGUMENTS_ONLY, "guard zones or NaN in what it allocates"),
    (_UNGUARDED, "guards on its memory"),
)


class GuardedExecution(Execution):
    """An execution under a `MemoryWatch`. `results` are the very tensors that it returned."""

    def __init__(
        self,
        implementation: Implementation,
        staged: StagedTensors,
        request: Request,
        watch: MemoryWatch,
        **options: Any,
    ) -> None:
        super().__init__(implementation, staged, request, **options)
        self.watch = watch
        self.results: dict[str, Tensor] = {}
        self._names: dict[int | None, str] = {}

    def run(self) -> Outcome:
        with closing(self.watch):
            for name, tensor in self._staged.tensors.items():
                self._surround(name, tensor)
            for name, variable in self._implementation.variables:
                # A write to a buffer has to outlast the call.
                if variable.trainable:
                    self.watch.surround(variable.tensor, until_closed=True)
                self._name(name, variable.tensor)
            return super().run()

    def name_of(self, overrun: Overrun) -> str:
        unnamed = f"a tensor of shape {list(overrun.shape)} that the call allocates"
        return self._names.get(overrun.storage, unnamed)

    def _surround(self, name: str, tensor: Tensor) -> None:
        """It is never moved back, since code may hold a tensor to keep its address unique."""
        self.watch.surround(tensor, until_closed=False)
        self._name(name, tensor)

    def _name(self, name: str, tensor: Tensor) -> bool:
        """Returns whether the tensor's memory had no name yet."""
        key = self.watch.storage_key(tensor)
        return key is not None and self._names.setdefault(key, name) == name

    def _keep(self, name: str, tensor: Tensor) -> None:
        """A view of an argument or of a module's state is not the call's own to keep intact."""
        if self._name(written_path(name), tensor) and not is_write(name):
            self.results[name] = tensor

    def _timed(self, phase: str, run: Callable[[], T]) -> T:
        with self.watch.allocating():
            return run()

    def _upstream(self, name: str, info: TensorInfo) -> Tensor:
        tensor = super()._upstream(name, info)
        self._surround(UPSTREAM, tensor)
        return tensor

    def _read_outputs(self, found: Mapping[str, Any]) -> None:
        super()._read_outputs(found)
        for name, value in found.items():
            if self._adapter.is_tensor(value):
                self._keep(name, value)

    def _add_gradient(self, totals: dict[str, Array], name: str, gradient: Tensor) -> None:
        super()._add_gradient(totals, name, gradient)
        self._keep(self._request.gradient_name(name), gradient)


class MemoryGuards:
    """Guards one kernel's calls on drawn values. What they find is the outcome's `fault`."""

    def __init__(self, adapter: SupportsMemoryGuards, fn: Callable[..., Any]) -> None:
        self._adapter = adapter
        self._fn = fn
        self._level = 0
        self._has_overrun = False
        self._passed_operator_calls: set[Hashable] = set()

    def left_out(self) -> list[str]:
        _, lacking = _LEVELS[self._level]
        return [f"it cannot run with {lacking}"] if lacking else []

    def execute(self, implementation: Implementation, values: Values, request: Request) -> Outcome:
        make = partial(_on_host, implementation, values, request)
        if implementation.under_test and not request.example.timed_values:
            return self.watch_over(implementation, request, make)
        # As its own oracle, a kernel that overruns would corrupt the heap before it fails.
        if self._has_overrun and implementation.fn is self._fn:
            guarding = _with_zeros(_LEVELS[self._level][0])
            return make(self._watch(implementation, request, guarding)).run()
        return implementation.execute(implementation.stage(values, request.example), request)

    def watch_over(
        self,
        implementation: Implementation,
        request: Request,
        make: Callable[[MemoryWatch], GuardedExecution],
    ) -> Outcome:
        """Run what `make` gives under the guards. Its outcome has to hold arrays."""

        def run(guarding: Guarding) -> Outcome:
            return make(self._watch(implementation, request, guarding)).run()

        guarding, _ = _LEVELS[self._level]
        execution = make(self._watch(implementation, request, guarding))
        try:
            outcome = execution.run()
        except Exception as error:
            if guarding == _UNGUARDED or is_out_of_memory(self._adapter, error):
                raise
            if _raises(run, _with_zeros(guarding)):
                run(_UNGUARDED)  # If the error is the code's own, it is raised here.
                self._level += 1
                return self.watch_over(implementation, request, make)
            if not _raises(run, guarding):
                raise
            is_unwritten = not _raises(run, replace(guarding, poisons_unwritten=False))
            fault = _bad_read(is_unwritten, f"what was put there made it raise {summary(error)}")
            return replace(run(_with_zeros(guarding)), fault=fault)
        outcome.fault = (
            self._overrun(execution)
            or _poisoned(outcome, request, run, guarding)
            or self._misregistered(execution.watch)
        )
        return outcome

    def check_two_calls(
        self,
        kernel: Implementation,
        reference: Evaluator | None,
        calls: Sequence[tuple[Values, Request]],
    ) -> None:
        """Raise `Fault` if the second call misuses memory, or changes a result of the first.

        The latter is allowed where the reference does the same.
        """
        changed, fault = self._call_twice(kernel, calls)
        if fault:
            raise fault
        if changed and isinstance(reference, Implementation):
            allowed, _ = self._call_twice(reference, calls)
            changed = [name for name in changed if name not in allowed]
        if changed:
            raise overwritten_by_the_next_call(changed[0])

    def _call_twice(
        self, implementation: Implementation, calls: Sequence[tuple[Values, Request]]
    ) -> tuple[list[str], Fault | None]:
        """The first call's results that the second changed, and the second's own fault."""
        (values, request), following = calls
        guarding = _LEVELS[self._level][0] if implementation.under_test else _UNGUARDED
        try:
            with implementation.context(request.example):
                watch = self._watch(implementation, request, guarding)
                execution = _on_host(implementation, values, request, watch)
                execution.run()
            before = implementation.as_arrays(execution.results)
            fault = implementation.run(*following).fault
            after = implementation.as_arrays(execution.results)
        except Exception as error:
            if is_out_of_memory(self._adapter, error):
                raise
            # To refuse is no wrong answer. A CUDA graph does so when an old output is read.
            return [], None
        return [name for name in before if has_changed(after[name], before[name])], fault

    def _watch(
        self, implementation: Implementation, request: Request, guarding: Guarding
    ) -> MemoryWatch:
        is_timed_shape = request.example.sizes == implementation.arguments.timed_sizes
        return self._adapter.watch_memory(guarding, is_timed_shape)

    def _overrun(self, execution: GuardedExecution) -> Fault | None:
        overrun = execution.watch.overrun()
        if overrun is None:
            return None
        self._has_overrun = True
        side = "past the end" if overrun.is_past_end else "before the start"
        elements = "1 element" if overrun.elements == 1 else f"{overrun.elements} elements"
        return MemoryFault(
            f"the call writes {side} of {execution.name_of(overrun)}",
            f"it changed {elements} of the guard zone there",
            advice="Look for a store with a missing or a wrong mask.",
        )

    def _misregistered(self, watch: MemoryWatch) -> Fault | None:
        """Of each operator, the first call that is of a new kind is tested."""
        tested = set()
        for call in watch.operator_calls:
            if call.name in tested or call.signature in self._passed_operator_calls:
                continue
            if violation := call.violation():
                return MemoryFault(
                    f"{call.name} is registered wrongly",
                    violation,
                    advice="Mend its registration, which autograd and compilers rely on.",
                )
            tested.add(call.name)
            self._passed_operator_calls.add(call.signature)
        return None


def _on_host(
    implementation: Implementation, values: Values, request: Request, watch: MemoryWatch
) -> GuardedExecution:
    staged = implementation.stage(values, request.example)
    return GuardedExecution(implementation, staged, request, watch)


def overwritten_by_the_next_call(name: str) -> Fault:
    return MemoryFault(
        f"{name} was overwritten by the next call",
        "it lies in a buffer that the code uses again",
        tensor=name,
        advice="Return a new tensor, or take the buffer as an argument with inplace=.",
    )


def _with_zeros(guarding: Guarding) -> Guarding:
    return replace(guarding, poisons_unwritten=False, poisons_zones=False)


def _raises(run: Callable[[Guarding], Outcome], guarding: Guarding) -> bool:
    try:
        run(guarding)
    except Exception:
        return True
    return False


def _poisoned(
    outcome: Outcome, request: Request, run: Callable[[Guarding], Outcome], guarding: Guarding
) -> Fault | None:
    """A NaN or a filler is the guards' if it goes away when they hold zeros. That takes no oracle.

    An object's tensors are left to the comparison, since a cache may have room that is unwritten.
    """
    found = {
        name: array
        for name, array in request.tensors(outcome).items()
        if not is_write(name) and name not in outcome.in_objects and _is_filler(array).any()
    }
    if not found:
        return None

    def cured(other: Guarding) -> dict[str, int]:
        arrays = request.tensors(run(other))
        counts = {
            name: int(np.count_nonzero(_is_filler(array) & _is_cured(arrays[name])))
            for name, array in found.items()
            if name in arrays and arrays[name].shape == array.shape
        }
        return {name: count for name, count in counts.items() if count}

    # What does not come back is not down to memory, and the comparison will find it.
    if not cured(_with_zeros(guarding)) or cured(guarding):
        return None
    unwritten = cured(replace(guarding, poisons_unwritten=False))
    for name, count in (unwritten or cured(_with_zeros(guarding))).items():
        what = "NaN" if found[name].dtype.kind == "f" else "filler"
        reached = f"{count} of {found[name].size} elements of {name}"
        return _bad_read(bool(unwritten), f"the {what} that was put there reached {reached}", name)
    return None


def _is_filler(array: Array) -> Array:
    return np.asarray(
        np.isnan(array) if array.dtype.kind == "f" else np.isin(array, INTEGER_FILLERS)
    )


def _is_cured(array: Array) -> Array:
    return np.asarray(np.isfinite(array) if array.dtype.kind == "f" else array == 0)


def _bad_read(is_unwritten: bool, detail: str, tensor: str | None = None) -> Fault:
    if is_unwritten:
        claim = "the call uses memory that it never wrote"
        advice = "Write every element of what it allocates, or allocate zeros."
    else:
        claim = "the call reads outside its tensors"
        advice = "Look for a load with a missing or a wrong mask."
    return MemoryFault(claim, detail, tensor=tensor, advice=advice)
