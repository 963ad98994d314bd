"""Carries out one request, and reads what came of it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from pytest_dlbench.adapter import (
    FLOATS,
    Array,
    SupportsLargeTensors,
    SupportsLargeWeights,
    Tape,
    Tensor,
    TensorInfo,
    is_fixed,
    require,
)
from pytest_dlbench.checks.lost_device import watching_call
from pytest_dlbench.checks.outputs import has_changed, split_outputs
from pytest_dlbench.checks.precision import rounded
from pytest_dlbench.checks.request import Outcome, Request, Values
from pytest_dlbench.checks.stored_weights import as_stored
from pytest_dlbench.checks.tensor_names import (
    ADDED_LOSS,
    UPSTREAM,
    gradient_name,
    is_parameter,
    is_write,
)
from pytest_dlbench.inputs import FP8_DTYPES

if TYPE_CHECKING:
    from pytest_dlbench.checks.implementation import Implementation, StagedTensors

T = TypeVar("T")

# At second order, the upstream gradient is multiplied by 1 + output / this. Outputs are mostly
# within 4 of zero, so it seldom changes its sign.
_OUTPUT_DAMPING = 4


class Execution:
    """One request on one implementation: a forward pass, and a backward pass if it has sources."""

    def __init__(
        self,
        implementation: "Implementation",
        staged: "StagedTensors",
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
        device, under_test = self._implementation.device, self._implementation.under_test
        with watching_call(self._adapter, device, self._request.example, under_test):
            if self._request.record:
                tape = self._record_forward()
                self._read_outputs(tape.outputs)
                if self._request.sources:
                    self._backward(tape)
            else:
                with self._adapter.no_gradients():
                    found = self._pass("forward", partial(self._compute, self._staged.tensors))
                self._read_outputs(found)
            self._note_overwritten()
        return self._outcome

    def _pass(self, phase: str, run: Callable[[], T]) -> T:
        """Code may work on a stream of its own, which waits for no other and holds up no other."""
        self._adapter.wait(self._implementation.device)
        result = self._timed(phase, run)
        self._adapter.wait(self._implementation.device)
        return result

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
        tape = self._pass("forward", record)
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
            if not (self._is_first_call and implementation.reports_first_call):
                self._sketch_as_they_come(tape, sources, totals)
            gradients = self._pass("backward", partial(tape.gradients, upstream))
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
            is_stored = name in values and as_stored(values[name]) is not None
            if is_stored and (request.state_only or self._implementation.widens_on_use):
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
