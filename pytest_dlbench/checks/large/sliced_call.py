"""The tensors of one full-size call, and the oracle's answers for slices of them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from pytest_dlbench.adapter import FLOATS, Shape, SupportsLargeTensors, Tensor, TensorInfo, require
from pytest_dlbench.checks.case import Case
from pytest_dlbench.checks.device_execution import DeviceExecution
from pytest_dlbench.checks.implementation import Implementation, StagedTensors
from pytest_dlbench.checks.kernel.oracle import Oracle, WithoutGradients
from pytest_dlbench.checks.large.slicing import Slice, Slicing, with_upstream
from pytest_dlbench.checks.request import Evaluator, Outcome, Request, Values
from pytest_dlbench.checks.tensor_names import gradient_name

Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class SlicedCall:
    """What the kernel was given on the device, and how that is cut."""

    case: Case
    staged: StagedTensors
    request: Request
    slicing: Slicing

    @cached_property
    def adapter(self) -> SupportsLargeTensors:
        return require(self.case.adapter, SupportsLargeTensors)

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        return {name: tuple(tensor.shape) for name, tensor in self.staged.tensors.items()}

    def weights(self, part: Slice) -> dict[str, float]:
        """For each output that is a mean, this slice's weight in it."""
        return self.slicing.mean_weights(part, self.shapes, self._labels)

    def answer(self, oracle: Oracle, part: Slice, perturbation: float = 0.0) -> Tensors:
        """The oracle's tensors for a slice, by name. The inputs may be perturbed by that share."""
        with self.adapter.in_float64():
            inputs = self._cut(self.staged.tensors, part)
            if perturbation:
                inputs = dict(self._perturbed(inputs, perturbation))
        outputs = _SliceEvaluator(self, oracle.outputs, part)
        gradients = outputs
        if oracle.gradients is not oracle.outputs:
            gradients = _SliceEvaluator(self, oracle.gradients, part)
        outcome = replace(oracle, outputs=outputs, gradients=gradients).evaluate(
            inputs, self.request
        )
        if self._has_no_weight(part):
            # Every label is ignored, so the mean is 0/0 here and adds nothing to the whole.
            nothing = self.weights(part).keys() | map(gradient_name, outcome.gradients)
            tensors = self.on_device(self.request.tensors(outcome))
            return tensors | {
                name: self.adapter.arrays.zeros_like(tensors[name]) for name in nothing
            }
        return self.on_device(self.request.tensors(outcome))

    def _has_no_weight(self, part: Slice) -> bool:
        weights = self.weights(part)
        only_means = bool(weights) and self.staged.upstream.keys() <= weights.keys()
        return only_means and not any(weights.values())

    def on_host(self, part: Slice) -> tuple[Values, Request]:
        """A slice as an example for the host: its values, and a request with its upstream."""
        inputs = self._cut(self.staged.tensors, part)
        upstream = self._cut(self.staged.upstream, part)
        arrays = {name: self.adapter.to_numpy(tensor) for name, tensor in upstream.items()}
        request = replace(self.request, example=replace(self.request.example, on_device=False))
        return self.arrays_of(inputs), with_upstream(request, arrays, self.weights(part))

    def arrays_of(self, inputs: Mapping[str, Tensor]) -> Values:
        arrays = {name: self.adapter.to_numpy(tensor) for name, tensor in inputs.items()}
        return {**self.staged.values, **arrays}

    def upstream(self, part: Slice, name: str, info: TensorInfo) -> Tensor:
        """An output that the kernel did not differentiate gets zeros."""
        if name not in self.staged.upstream:
            return self.adapter.tensor(np.zeros(info.shape), info.dtype, info.device)
        cut = self.slicing.cut(name, self.staged.upstream[name], part)
        tensor = self.adapter.cast(cut, info.dtype)
        weight = self.weights(part).get(name)
        return tensor if weight is None else tensor * weight

    def on_device(self, found: Mapping[str, Any]) -> Tensors:
        """NumPy code gives arrays, and a call may return plain numbers."""
        tensors = {}
        with self.adapter.in_float64():
            for name, value in found.items():
                if not self.adapter.is_tensor(value):
                    dtype = "fp64" if value.dtype.kind == "f" else value.dtype.name
                    value = self.adapter.tensor(value, dtype, self.case.cell.device)
                tensors[name] = value
        return tensors

    @cached_property
    def _labels(self) -> Values:
        names = [axis.labels for axis in self.slicing.axes if axis.labels]
        return {name: self.adapter.to_numpy(self.staged.tensors[name]) for name in names}

    def _cut(self, tensors: Mapping[str, Tensor], part: Slice) -> Tensors:
        return {
            name: self.slicing.cut(name, self.adapter.detached(tensor), part)
            for name, tensor in tensors.items()
        }

    def _perturbed(self, inputs: Tensors, share: float) -> Iterator[tuple[str, Tensor]]:
        """A tensor that all slices share moves in the same way in each."""
        adapter = self.adapter
        for seed, (name, tensor) in enumerate(inputs.items()):
            info = adapter.describe(tensor)
            if info.dtype in FLOATS:
                uniform = adapter.random("uniform", int(np.prod(info.shape)), seed, info.device)
                steps = adapter.cast(adapter.arrays.reshape(2 * uniform - 1, info.shape), "fp64")
                tensor = adapter.cast(tensor, "fp64") * (1 + share * steps)
            yield name, tensor


class Sums:
    """Adds up, in float64, the tensors to which several slices contribute.

    Attributes:
        places: For each total, its tensor's name and one of the slices that it comes from.
    """

    def __init__(self, call: SlicedCall) -> None:
        self._call = call
        self._totals: dict[tuple[str, str], Tensor] = {}
        self.places: list[tuple[str, Slice]] = []

    def add(self, part: Slice, tensors: Tensors) -> None:
        adapter = self._call.adapter
        weights = self._call.weights(part)
        for name in filter(self._call.slicing.is_summed, tensors):
            key = self._key(name, part)
            with adapter.in_float64():
                term = adapter.cast(tensors[name], "fp64")
                if name in weights:
                    term *= weights[name]
                if key in self._totals:
                    self._totals[key] += term
                else:
                    self._totals[key] = term
                    self.places.append((name, part))

    def total(self, name: str, part: Slice) -> Tensors:
        """Under its name. It is empty if no slice gave that tensor."""
        key = self._key(name, part)
        return {name: self._totals[key]} if key in self._totals else {}

    def _key(self, name: str, part: Slice) -> tuple[str, str]:
        return name, repr(self._call.slicing.index(name, part))


@dataclass(frozen=True)
class _SliceEvaluator:
    """An evaluator that is given one slice's tensors. Only NumPy code gets them on the host."""

    call: SlicedCall
    evaluator: Evaluator
    part: Slice

    @property
    def dtype(self) -> str:
        return self.evaluator.dtype

    def run(self, values: Mapping[str, Tensor], request: Request) -> Outcome:
        call = self.call
        evaluator = self.evaluator
        if isinstance(evaluator, WithoutGradients):
            unrecorded = replace(request, sources=(), record=False)
            return replace(self, evaluator=evaluator.reference).run(values, unrecorded)
        if not isinstance(evaluator, Implementation):
            return evaluator.run(call.arrays_of(values), request)
        with evaluator.context(request.example):
            tensors = {
                slot.name: call.adapter.cast(values[slot.name], evaluator.dtype_of(slot))
                for slot in evaluator.arguments.slots
            }
            staged = StagedTensors(call.staged.values, tensors)
            return DeviceExecution(evaluator, staged, request, self._upstream).run()

    def _upstream(self, name: str, info: TensorInfo) -> Tensor:
        return self.call.upstream(self.part, name, info)
