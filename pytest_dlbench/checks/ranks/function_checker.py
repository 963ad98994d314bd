"""The check of a function on ranks. Each draws the inputs of all, and compares its own outputs."""

import inspect
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pytest_dlbench.adapter import FLOATS, Array, Tensor, TensorInfo
from pytest_dlbench.checks import examples, finite_differences, tolerance
from pytest_dlbench.checks.arguments import tree
from pytest_dlbench.checks.checker import Checker
from pytest_dlbench.checks.closeness import first_fault
from pytest_dlbench.checks.examples import Example
from pytest_dlbench.checks.failure_message import FailureReporter
from pytest_dlbench.checks.faults import Fault, beyond
from pytest_dlbench.checks.labels import require_dtype, returned_dtype
from pytest_dlbench.checks.precision import FORMATS, coarsest
from pytest_dlbench.checks.ranks.function import FunctionOnRanks, named_outputs
from pytest_dlbench.checks.ranks.group import failing_together
from pytest_dlbench.checks.request import Values
from pytest_dlbench.checks.tensor_names import gradient_name
from pytest_dlbench.results.records import Check

_REGIMES = (examples.PLAIN, examples.OFFSET, examples.WHOLE)
_DRAWN_SHAPES = 5
_DIRECTIONS = 3
# About the cube root of float64's epsilon, where rounding and curvature add equal errors.
_STEP = 1e-6
# A gradient's norm counts as at least this, so that one of zero is not held to its rounding.
_LEAST_GRADIENT_NORM = 1e-2
# What an output of zeros is measured against.
_LEAST_SCALE = 1e-30
# Larger examples have their outputs checked, and no finite differences taken.
_MOST_ELEMENTS_FOR_GRADIENTS = 2**22
# Added to the seed for the values after timing. It is more than there are examples.
_AFTER_TIMING = 99


class FunctionOnRanksChecker(Checker):
    """Compares a function with a NumPy reference. The loss is the sum of every rank's.

    `allowed_error` is the user's tolerance, and `extra_sizes` more to try for the first `Dim`.

    Attributes:
        overwritten: The arguments that some rank's call has changed.
        outputs: What the first call returned.
        first_call: The seconds that it took.
    """

    def __init__(
        self,
        function: FunctionOnRanks,
        reference: Callable[..., Any] | None,
        seed: int,
        allowed_error: float = 0.0,
        output_dtype: str | None = None,
        extra_sizes: Sequence[int] = (),
    ) -> None:
        self._function = function
        self._adapter = function.adapter
        self._ranks = function.ranks
        self._reference = reference
        self._seed = seed
        self._output_dtype = output_dtype
        self._extra_sizes = extra_sizes
        self._reporter = FailureReporter(function.cell.precision, seed)
        self._allowed_error = allowed_error
        self._size_at_timed_shape: dict[str, float] = {}
        self._worst_error = 0.0
        self.timed = Example(function.arguments.timed_sizes, seed)
        self.overwritten: set[str] = set()
        self.outputs: dict[str, TensorInfo] = {}
        self.first_call = 0.0

    @property
    def _floor(self) -> float:
        returned = returned_dtype(self._output_dtype, self.outputs.values())
        precision = coarsest(self._function.cell.precision, returned)
        return max(FORMATS[precision].floor, self._allowed_error)

    @property
    def _slope_tolerance(self) -> float:
        return max(tolerance.LEAST_SLOPE_TOLERANCE, tolerance.REFERENCE_MARGIN * self._floor)

    def check(self, only_timed_shape: bool = False) -> Check:
        start = time.perf_counter()
        if self._reference is None:
            advice = "Give reference=, a NumPy function of every rank's inputs, stacked"
            self._reporter.give_up("on ranks it needs a reference", advice)
        every = [self.timed]
        if not only_timed_shape:
            every += self._drawn_examples()
        for example in every:
            self._check_example(example, self._function.stage(example))
        sources = list(self._function.sources)
        return Check(
            against="NumPy reference, finite differences" if sources else "NumPy reference",
            seed=self._seed,
            examples=len(every),
            discarded=0,
            regimes=list(_REGIMES),
            layouts=[],
            refused=[],
            gradients=sources,
            order=1,
            worst_error=self._worst_error,
            power=self._slope_tolerance if sources else None,
            seconds=time.perf_counter() - start,
            notes=[] if sources else ["no power: only outputs were checked"],
        )

    def start_unchecked(self) -> None:
        self._call(self.timed, self._function.stage(self.timed))

    def stage_for_timing(self) -> dict[str, Tensor]:
        """The tensors to time on, which `check_again` later fills with new values."""
        self._timed_tensors = self._function.stage(self.timed)
        return self._timed_tensors

    def check_again(self) -> None:
        example = replace(self.timed, seed=self._seed + _AFTER_TIMING)
        arrays = self._function.drawn(example, self._ranks.rank)
        refilled = {
            name: self._adapter.refill(tensor, arrays[name])
            for name, tensor in self._timed_tensors.items()
        }
        self._check_example(example, refilled, "after timing")

    def _drawn_examples(self) -> Iterator[Example]:
        """Fewer elements than ranks, one more than ranks, and drawn sizes."""
        from pytest_dlbench.checks import search

        dims = self._function.arguments.dims
        draws = iter(search.draws(3 * _DRAWN_SHAPES * len(dims) + 1, self._seed))
        shapes = [
            {dim.name: dim.nearest(size) for dim in dims} for size in (1, self._ranks.size + 1)
        ]
        for index in range(_DRAWN_SHAPES):
            sizes = {}
            for dim in dims:
                # Three draws of four bits. Each shape may be a quarter as large as the last.
                drawn = next(draws) * 256 + next(draws) * 16 + next(draws)
                sizes[dim.name] = dim.nearest((drawn >> 2 * index) + 1)
            shapes.append(sizes)
        shapes += [{**shapes[0], dims[0].name: size} for size in self._extra_sizes]
        for index, sizes in enumerate(shapes, 1):
            yield Example(
                self._function.arguments.possible(sizes),
                self._seed + index,
                _REGIMES[index % len(_REGIMES)],
            )

    def _call(self, example: Example, tensors: Mapping[str, Tensor]) -> dict[str, Array]:
        adapter = self._adapter
        start = time.perf_counter()
        with adapter.no_gradients():
            outputs = self._function.forward(tensors)
        got = {name: adapter.to_numpy(tensor) for name, tensor in outputs.items()}
        if not self.first_call:
            self.first_call = time.perf_counter() - start
            self.outputs = {name: adapter.describe(tensor) for name, tensor in outputs.items()}
            self._require_true_label()
        own = self._function.drawn(example, self._ranks.rank)
        changed = [n for n, t in tensors.items() if not np.array_equal(adapter.to_numpy(t), own[n])]
        # Sharing also finds a rank that has skipped a collective, before the next call.
        self.overwritten.update(*self._ranks.share(changed, "the end of a call"))
        return got

    def _require_true_label(self) -> None:
        slots = self._function.arguments.slots
        cast_shapes = [slot.shape(self.timed.sizes) for slot in slots if slot.dtype is None]
        floats = [info for info in self.outputs.values() if info.dtype in FLOATS]
        require_dtype(self._function.cell.dtype, self._output_dtype, floats, cast_shapes)

    def _gradients(self, example: Example) -> dict[str, Array]:
        function = self._function
        if not function.sources:
            return {}
        tape = function.record(function.stage(example))
        if not tape.tracked:
            return {}
        gradients = tape.gradients(function.upstream(tape, example))
        return {
            name: self._adapter.to_numpy(gradient)
            for name, gradient in zip(function.sources, gradients, strict=True)
            if gradient is not None
        }

    def _check_example(
        self, example: Example, tensors: Mapping[str, Tensor], when: str = ""
    ) -> None:
        got = self._call(example, tensors)
        gradients = self._gradients(example)
        stacked = self._every_ranks_values(example)
        with failing_together(self._ranks), self._reporter.comparing(example, when):
            self._compare_outputs(got, self._truth(stacked, self._ranks.rank))
            if sum(array.size for array in stacked.values()) <= _MOST_ELEMENTS_FOR_GRADIENTS:
                for name in self._function.sources:
                    gradient = gradients.get(name, np.zeros(stacked[name].shape[1:]))
                    self._compare_gradient(example, stacked, name, gradient)

    def _every_ranks_values(self, example: Example) -> dict[str, Array]:
        """Stacked along a first axis, with floats in float64."""
        drawn = [self._function.drawn(example, rank) for rank in range(self._ranks.size)]
        return {
            slot.name: np.stack(
                [own[slot.name] for own in drawn], dtype=float if slot.floating else None
            )
            for slot in self._function.arguments.slots
        }

    def _truth(self, stacked: Values, rank: int) -> dict[str, Array]:
        assert self._reference is not None
        copies = {name: array.copy() for name, array in stacked.items()}
        args, kwargs = self._function.arguments.fill(copies)
        if "rank" in inspect.signature(self._reference).parameters:
            kwargs = {**kwargs, "rank": rank}
        leaves = tree.outputs(self._adapter, self._reference(*args, **kwargs))
        return named_outputs([np.asarray(leaf.value) for leaf in leaves])

    def _compare_outputs(self, got: Values, truth: Values) -> None:
        if got.keys() != truth.keys():
            raise Fault("it returns other tensors than the reference", f"it has {len(got)}")
        for name, expected in truth.items():
            if got[name].shape != expected.shape:
                detail = f"its shape is not {list(expected.shape)}"
                raise Fault(f"{name} is wrong", detail, tensor=name)
            if expected.dtype.kind != "f":
                if not np.array_equal(got[name], expected):
                    raise Fault(f"{name} is wrong", "its values differ", tensor=name)
            elif expected.size:
                self._compare_floats(name, got[name], expected)

    def _compare_floats(self, name: str, got: Array, expected: Array) -> None:
        scale = tolerance.rms(expected)
        usual = self._size_at_timed_shape.setdefault(name, scale)
        if expected.size < tolerance.FEW_ELEMENTS:
            # A few sums may all cancel, and keep the rounding of terms of the usual size.
            scale = max(scale, usual)
        scale = max(scale, _LEAST_SCALE)
        allowed = tolerance.allowance(self._floor, tolerance.Errors())
        if fault := first_fault({name: got}, {name: expected}, lambda *_: allowed, {name: scale}):
            raise fault
        self._worst_error = max(self._worst_error, tolerance.rms(got - expected) / scale)

    def _loss(self, example: Example, stacked: Values) -> float:
        total = 0.0
        for rank in range(self._ranks.size):
            for name, output in self._truth(stacked, rank).items():
                if output.dtype.kind == "f":
                    upstream = self._function.drawn_upstream(example, name, output.shape, rank)
                    total += tolerance.dot(upstream, output)
        return total

    def _slope(self, example: Example, stacked: Values, name: str, direction: Array) -> float:
        """Of the loss, when this rank's tensor moves along `direction`."""
        of_all_ranks = np.zeros_like(stacked[name])
        of_all_ranks[self._ranks.rank] = direction

        def loss_at(distance: float) -> float:
            return self._loss(example, {**stacked, name: stacked[name] + distance * of_all_ranks})

        return finite_differences.central_slope(loss_at, _STEP)

    def _compare_gradient(self, example: Example, stacked: Values, name: str, got: Array) -> None:
        rng = finite_differences.direction_generator(example.seed)
        norm = max(tolerance.norm(got), _LEAST_GRADIENT_NORM)
        for _ in range(_DIRECTIONS):
            direction = rng.standard_normal(got.shape)
            slope = self._slope(example, stacked, name, direction)
            error = abs(slope - tolerance.dot(got, direction)) / max(norm, abs(slope))
            if not error <= self._slope_tolerance:
                detail = f"along a drawn direction it is {beyond(error, self._slope_tolerance)}"
                advice = "The loss is the sum of every rank's, so a gradient has terms from all."
                raise Fault(f"{gradient_name(name)} is wrong", detail, tensor=name, advice=advice)
