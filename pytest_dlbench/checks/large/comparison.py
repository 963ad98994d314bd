"""Holds one full-size call of the kernel to an oracle that runs in slices.

The device accepts what is within the tolerance. A slice that is not goes to the host, whose
comparison knows about kinks, cancellation and overflow, and has the last word.
"""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from pytest_dlbench.adapter import Array, is_out_of_memory
from pytest_dlbench.checks.device_measures import DeviceMeasures
from pytest_dlbench.checks.examples import describe_sizes
from pytest_dlbench.checks.faults import Discard, Fault, Place
from pytest_dlbench.checks.faults import summary as error_summary
from pytest_dlbench.checks.kernel.comparison import DOUBTFUL_EXCESS, compare
from pytest_dlbench.checks.kernel.example_checker import ExampleSummary
from pytest_dlbench.checks.kernel.expectation import Expectation
from pytest_dlbench.checks.kernel.oracle import Oracle
from pytest_dlbench.checks.kernel.overwrites import overwritten
from pytest_dlbench.checks.large.device_tolerance import DeviceTolerance, Difference
from pytest_dlbench.checks.large.memory import fits_on_host, within_memory
from pytest_dlbench.checks.large.sliced_call import SlicedCall, Sums, Tensors
from pytest_dlbench.checks.large.slicing import Slice, Slicing
from pytest_dlbench.checks.large.wider_slices import answer_if_cheap, require_independent_rows
from pytest_dlbench.checks.power import BLUNT
from pytest_dlbench.checks.precision import FORMATS
from pytest_dlbench.checks.request import Outcome, Request, Values, mapped
from pytest_dlbench.checks.tensor_names import is_buffer, is_write, written_path

# After this long, the slices that are left are not compared.
MOST_SECONDS = 120
# Where the host cannot look for kinks, the truth is measured with inputs that are off by this
# share of the floor. In bf16 that is the host's own perturbation, and in fp32 it is 32 epsilons,
# which crosses as many kinks as a sum of a thousand terms can.
_PERTURBATION_IN_FLOORS = 1 / 8

# Gives the host's expectation for some values, given the sizes that the tensors have had so far.
Expect = Callable[[Values, Request, Oracle, dict[str, float]], Expectation]


class SlicedComparison:
    """One call's outcome against the oracle. `run` raises `Fault` or `Discard` unless it passes."""

    def __init__(
        self, call: SlicedCall, oracle: Oracle, outcome: Outcome, expect: Expect, precision: str
    ) -> None:
        self._call = call
        self._slicing = call.slicing
        self.oracle = oracle
        self.request = call.request
        self._outcome = outcome
        self._expect = expect
        self._precision = precision
        self._got = call.on_device(call.request.tensors(outcome))
        counts = {name: math.prod(tensor.shape) for name, tensor in self._got.items()}
        shapes = [*call.shapes.values(), *(array.shape for array in call.staged.values.values())]
        self._most_elements = max(*counts.values(), *map(math.prod, shapes))
        self._measures = DeviceMeasures(call.adapter, call.case.cell.device)
        self.tolerance = DeviceTolerance(
            self._measures,
            call.request.example,
            precision,
            call.case.tolerance_of,
            terms={name: self._most_elements / max(count, 1) for name, count in counts.items()},
        )
        declared = call.case.arguments.inplace
        self._undeclared_writes = [
            path for path in outcome.changed if path not in declared and not is_buffer(path)
        ]
        self._compared = 0
        self._skipped_sums: list[str] = []

    def run(self, parts: Sequence[Slice], needed: int) -> None:
        """Compare the first `needed` slices, and then as many as time allows.

        Whatever the verdict, it raises `RowsDependOnEachOther` if the slices were no truth.
        """
        self._require_full_lengths()
        truths: dict[Slice, Tensors] = {}
        sums = Sums(self._call)
        try:
            self._compare(parts, needed, truths, sums)
        except (Fault, Discard):
            # Gradients that are the kernel's own follow from outputs that have their own rows.
            by_rows = not any(map(self._slicing.is_summed, self._outcome.outputs))
            with_gradients = not (self.oracle.differenced and by_rows)
            self._require_independent_rows(truths, sums, len(parts), with_gradients)
            raise
        self._require_independent_rows(truths, sums, len(parts), with_gradients=False)

    def _compare(
        self, parts: Sequence[Slice], needed: int, truths: dict[Slice, Tensors], sums: Sums
    ) -> None:
        """`truths` is left with those of the first slice and the last that was looked at."""
        deadline = time.monotonic() + MOST_SECONDS
        has_only_sums = all(map(self._slicing.is_summed, self._got))
        for part in parts:
            if self._compared >= needed and time.monotonic() > deadline and not has_only_sums:
                self._skipped_sums = list(dict.fromkeys(name for name, _ in sums.places))
                return
            if len(truths) > 1:
                truths.popitem()
            truths[part] = self._truth(part)
            self._compare_rows(part, truths[part])
            sums.add(part, truths[part])
            self._compared += 1
        self._compare_sums(sums, parts)

    def _require_independent_rows(
        self, truths: dict[Slice, Tensors], sums: Sums, slices: int, with_gradients: bool
    ) -> None:
        if slices == 1:
            return
        call = self._call
        if not with_gradients:
            call = replace(call, request=replace(call.request, sources=(), record=False))
        complete = sums if self._compared == slices else Sums(call)
        require_independent_rows(call, self.oracle, truths, complete)

    def describe(self, summary: ExampleSummary, phase: str, slices: int) -> None:
        """Add to the summary what `run` has compared, out of so many slices."""
        where = f"{phase} at {describe_sizes(self.request.example.sizes)}"
        against = self.oracle.describe(backward=False)
        if self._slicing.axes:
            along = " and ".join(axis.name for axis in self._slicing.axes)
            against += f", run in {slices} slices along {along}"
        if self._compared == slices:
            summary.compared.append(f"{where}: every element, with {against}")
            return
        some = f"{self._compared} of {slices} slices"
        summary.compared.append(
            f"{where}: the first, the last, those where 32-bit offsets wrap and drawn ones, "
            f"{some} in all, with {against}"
        )
        note = f"{where}, {MOST_SECONDS} s allowed {some} to be compared"
        if self._skipped_sums:
            note += f", and not the sums over them ({', '.join(self._skipped_sums)})"
        summary.left_out.append(note)

    def end_of(self, part: Slice, elements: int) -> Slice:
        """Its last rows, with about so many elements."""
        counts = self._slicing.rows_beside_shared(self._call.shapes, elements)
        along = zip(self._slicing.axes, part.rows, counts, strict=True)
        return Slice(tuple(axis.ranges(*rows, count)[-1] for axis, rows, count in along))

    def expectation(self, part: Slice) -> Expectation | None:
        """The host's, if the slice fits there."""
        return self._expectation(self._call, part) if self._fits_on_host(part) else None

    def _truth(self, part: Slice) -> Tensors:
        oracle = self.oracle
        try:
            truth = self._call.answer(oracle, part)
        except Exception as error:
            if is_out_of_memory(self._call.adapter, error):
                raise
            who = "reference" if oracle.has_reference else f"kernel in {oracle.outputs.dtype}"
            raise Discard(f"the {who} raised {error_summary(error)}", for_shape=True) from error
        ours = {name for name in self._got if not is_write(name)}
        if ours != {name for name in truth if not is_write(name)}:
            self._compare_on_host_if_it_fits(part)
            raise Fault("the outputs do not match", "the reference returns other tensors")
        return {name: tensor for name, tensor in truth.items() if not self._is_scratch(name)}

    def _is_scratch(self, name: str) -> bool:
        """A rival is not held to what the kernel leaves in an argument that it may overwrite."""
        case = self._call.case
        is_declared = is_write(name) and case.arguments.is_declared(written_path(name))
        return case.is_rival and is_declared and name not in self._outcome.outputs

    def _require_full_lengths(self) -> None:
        for axis in self._slicing.axes:
            for name, tensor in self._got.items():
                length = axis.length(self._call.shapes) * axis.per_row(name)
                at = axis.position_in(name)
                if at is not None and tuple(tensor.shape[at : at + 1]) != (length,):
                    detail = f"got {list(tensor.shape)}, expected {length} along axis {at}"
                    raise Fault(f"{name} has the wrong shape", detail, tensor=name)

    # What has its own rows in each slice

    def _compare_rows(self, part: Slice, truth: Tensors) -> None:
        rows = {name: t for name, t in truth.items() if not self._slicing.is_summed(name)}
        differs_in_writes = bool(self._undeclared_writes or rows.keys() - self._got.keys())
        if differs_in_writes and self._compare_on_host_if_it_fits(part):
            return
        if self._undeclared_writes:
            raise overwritten(self._call.case, self._undeclared_writes)
        rows = {name: tensor for name, tensor in rows.items() if name in self._got}
        got = {name: self._slicing.cut(name, self._got[name], part) for name in rows}
        answer = partial(self._answer_or_nothing, part)
        self._compare_tensors(
            got, rows, part, answer, partial(self._compare_on_host_if_it_fits, part)
        )

    def _compare_tensors(
        self,
        got: Tensors,
        truth: Tensors,
        part: Slice,
        answer: Callable[[Oracle, float], Tensors],
        compare_on_host: Callable[[], bool],
    ) -> None:
        """The tolerance widens by the reference's own error. Then the host decides, if it can."""
        outside = self.tolerance.outside(got, truth)
        if outside and (reference := self._reference_at_precision):
            outside = self.tolerance.widened(outside, answer(reference, 0.0))
        if not outside:
            return
        try:
            if compare_on_host():
                return
            perturbation = _PERTURBATION_IN_FLOORS * FORMATS[self._precision].floor
            if outside := self.tolerance.widened(outside, answer(self.oracle, perturbation)):
                raise self._fault(outside, part)
        except Fault as fault:
            if fault.tensor not in outside or not self._is_as_the_whole_reference(outside, part):
                raise

    @property
    def _reference_at_precision(self) -> Oracle | None:
        reference = self.oracle.at_precision
        if reference is None:
            return None
        return replace(self.oracle, outputs=reference, gradients=reference)

    def _is_as_the_whole_reference(self, outside: Mapping[str, Difference], part: Slice) -> bool:
        """It may lose digits at full size that it keeps in a slice, as to a mean's tiny factor.

        The kernel may then be as it is, or as far off, unless that would leave the check blunt.
        """
        reference = self._reference_at_precision
        if reference is None or not self._slicing.axes:
            return False
        whole = answer_if_cheap(self._call, reference, self._slicing.whole(self._call.shapes))
        cut = {name: self._slicing.cut(name, tensor, part) for name, tensor in whole.items()}
        if self.tolerance.agrees(outside, cut):
            return True
        if self.tolerance.widened(outside, cut):
            return False
        return all(self.tolerance.allowed(name).l2 < BLUNT for name in outside)

    def _answer_or_nothing(self, part: Slice, oracle: Oracle, perturbation: float) -> Tensors:
        """Not even a lack of memory may drop a difference that has been seen."""
        with suppress(Exception):
            return self._call.answer(oracle, part, perturbation)
        return {}

    # What all slices add up to

    def _compare_sums(self, sums: Sums, parts: Sequence[Slice]) -> None:
        others: dict[float, Sums] = {}

        def summed(name: str, part: Slice, oracle: Oracle, perturbation: float) -> Tensors:
            if perturbation not in others:
                others[perturbation] = Sums(self._call)
                for one in parts:
                    others[perturbation].add(
                        one, self._answer_or_nothing(one, oracle, perturbation)
                    )
            return others[perturbation].total(name, part)

        on_host = cache(partial(self._compare_on_host_if_it_fits, None))
        for name, part in sums.places:
            if name in self._got:
                got = {name: self._slicing.cut(name, self._got[name], part)}
                self._compare_tensors(
                    got, sums.total(name, part), part, partial(summed, name, part), on_host
                )

    # The host's verdict, and the device's where the host has no room

    def _fits_on_host(self, part: Slice) -> bool:
        cut = [self._slicing.cut(name, t, part) for name, t in self._got.items()]
        cut += [self._slicing.cut(name, t, part) for name, t in self._call.staged.tensors.items()]
        return fits_on_host(max(math.prod(tensor.shape) for tensor in cut))

    def _compare_on_host_if_it_fits(self, part: Slice | None) -> bool:
        """One slice, or with none the whole."""
        if not (self._fits_on_host(part) if part else fits_on_host(self._most_elements)):
            return False
        call = self._call if part else replace(self._call, slicing=Slicing())
        with suppress(MemoryError), within_memory(call.case):
            self._compare_on_host(call, part or Slice())
            return True
        return False

    def _expectation(self, call: SlicedCall, part: Slice) -> Expectation:
        expected = self._expect(*call.on_host(part), self.oracle, self.tolerance.sizes)
        if call.slicing.axes:
            expected.kernel = None  # It must not be called at a size that the test did not declare.
        return expected

    def _compare_on_host(self, call: SlicedCall, part: Slice) -> None:
        expected = self._expectation(call, part)
        slicing = call.slicing

        def read(name: str, tensor: Any) -> Array:
            if slicing.is_summed(name):
                return expected.truth.get(name, np.zeros(0))
            return call.case.kernel.as_array(slicing.cut(name, tensor, part))

        try:
            compare(expected, mapped(self._outcome, call.request, read))
        except Fault as fault:
            if fault.tensor in self._undeclared_writes and slicing.axes:
                fault.evidence = lambda: None  # The change need not lie in this slice.
            if fault.tensor in self._got:
                fault.place = self._place(fault.tensor, slicing.index(fault.tensor, part))
            raise
        for name in self._got.keys() & expected.truth.keys():
            if not slicing.is_summed(name):
                self.tolerance.allow(name, expected.noise(name), margin=1)

    def _fault(self, outside: Mapping[str, Difference], part: Slice) -> Fault:
        name, difference = next(iter(outside.items()))
        errors = difference.errors
        if not math.isfinite(difference.magnitude.size):
            raise Discard(f"{name} is not finite even in the exact computation")
        detail = "it is not finite, or has other values than the integers that it should"
        if math.isfinite(errors.l2):
            detail = errors.describe(self.tolerance.allowed(name))
        doubtful = self.tolerance.excess(name, difference) < DOUBTFUL_EXCESS
        fault = Fault(f"{name} is wrong", detail, tensor=name, doubtful=doubtful)
        if tuple(difference.got.shape) == tuple(difference.truth.shape):
            rows = self._measures.worst_rows(difference.got, difference.truth)
            to_numpy = self._call.adapter.to_numpy
            evidence = to_numpy(difference.got[rows]), to_numpy(difference.truth[rows])
            fault.evidence = lambda: evidence
            fault.place = self._place(name, self._slicing.index(name, part), rows)
        return fault

    def _place(self, name: str, *indices: tuple[slice, ...]) -> Place:
        """Of evidence that was cut from one of the kernel's tensors by each index in turn."""
        shape = tuple(self._got[name].shape)
        positions = [range(size) for size in shape]
        for index in indices:
            positions[: len(index)] = [
                whole[cut] for whole, cut in zip(positions, index, strict=False)
            ]
        return Place(shape, positions)
