"""Tries the sizes that `Dim(max=)` declares above the timed ones, as memory and time allow."""

import math
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import NoReturn

from pytest_dlbench.adapter import FLOATS
from pytest_dlbench.checks import examples, thresholds
from pytest_dlbench.checks.arguments import Arguments, Sizes
from pytest_dlbench.checks.examples import Example, describe_sizes
from pytest_dlbench.checks.failure_message import FailureReporter
from pytest_dlbench.checks.faults import Discard, Fault, Refusal
from pytest_dlbench.checks.implementation import Implementation
from pytest_dlbench.checks.kernel.example_checker import ExampleSummary
from pytest_dlbench.checks.kernel.example_log import ExampleLog
from pytest_dlbench.checks.large.among_zeros import KernelAmongZeros, Placement, find_placement
from pytest_dlbench.checks.large.example_checker import LargeExampleChecker
from pytest_dlbench.checks.large.memory import fits_on_host, within_memory
from pytest_dlbench.checks.large.slicing import WRAPS
from pytest_dlbench.checks.request import Evaluator
from pytest_dlbench.inputs import Dim

# The way up goes in steps, each with this many times the elements of the last. A step is not taken
# if the last two say that it would take longer than this.
_STEP = 4
_MOST_SECONDS = 90


def growing_dims(arguments: Arguments) -> list[Dim]:
    return [dim for dim in arguments.dims if dim.nearest(dim.largest) > dim.size]


@dataclass(frozen=True)
class LargestSizes:
    """The stage of a kernel's check that goes above the timed sizes.

    Attributes:
        on_device: Whether the examples can stay on the device.
        shrink_and_fail: Reports a fault in an example whose values were all drawn.
    """

    checker: LargeExampleChecker
    on_device: bool
    log: ExampleLog
    reporter: FailureReporter
    shrink_and_fail: Callable[[Fault, Example], NoReturn]
    progress: Callable[[str], None]

    def check(self) -> None:
        """All dimensions at their largest. Failing that, each alone beside small ones.

        If together they add little to the timed shape, alone is enough.
        """
        arguments = self.checker.case.arguments
        growing = growing_dims(arguments)
        if not growing:
            return
        timed = arguments.timed_sizes
        probe = self.checker.probe.sizes
        small = {name: min(probe[name], size) for name, size in timed.items()}
        is_far = math.prod(dim.largest / dim.size for dim in growing) > _STEP
        for phase in self.checker.phases:
            if (is_far or len(timed) == 1) and self._reaches(phase, growing, timed):
                continue
            for dim in growing if len(timed) > 1 else ():
                self._reaches(phase, [dim], {**small, dim.name: dim.size})

    def _reaches(self, phase: str, growing: Sequence[Dim], start: Sizes) -> bool:
        """Whether these dimensions' largest sizes were checked. The log says how far it came."""
        checker = self.checker
        arguments = checker.case.arguments
        steps = _steps(arguments, growing, start)
        beyond = [s for s in steps if examples.element_count(arguments, s) > thresholds.AMONG_ZEROS]
        placement = None
        if self.on_device and beyond:
            placement = find_placement(checker, phase, growing, start)
        dtypes = [info.dtype for info in checker.first.infos.values() if info.dtype in FLOATS]
        if placement is None or not all(placement.reaches(sizes, dtypes) for sizes in beyond):
            return not self._climb(phase, steps, partial(self._check_drawn, phase))
        # Results that the zeros change are checked as far as drawn values go.
        drawn = steps if placement.changed else steps[: -len(beyond)]
        what = f"{phase}'s {', '.join(sorted(placement.changed))}" if placement.changed else phase
        left = self._climb(what, drawn, partial(self._check_drawn, phase))
        if not placement.changed:
            left = beyond
        return not self._climb(phase, left, partial(self._check_sparsely, phase, placement))

    def _climb(
        self, what: str, steps: Sequence[Sizes], check: Callable[[Example], ExampleSummary]
    ) -> Sequence[Sizes]:
        """Check each step in turn. Returns those that it did not come to."""
        arguments = self.checker.case.arguments
        last: tuple[Example, ExampleSummary] | None = None
        times: list[tuple[int, float]] = []
        why = None
        for sizes in steps:
            elements = examples.element_count(arguments, sizes)
            if _expected_seconds(times, elements) > _MOST_SECONDS:
                why = f"it would take over {_MOST_SECONDS} s"
                break
            self.progress(f"checking {describe_sizes(sizes)}")
            example = Example(sizes, self.checker.seed, on_device=self.on_device)
            started = time.monotonic()
            try:
                last = example, check(example)
            except MemoryError:
                why = "it does not fit in memory"
                break
            except (Discard, Refusal) as reason:
                why = str(reason)
                break
            times.append((elements, time.monotonic() - started))
        if last:
            self.log.passed.append(last)
        left = steps[len(times) :]
        if left:
            self.log.left_out.append(
                f"{what} was not checked from {describe_sizes(left[0])} up: {why}"
            )
        return left

    def _check_drawn(self, phase: str, example: Example) -> ExampleSummary:
        checker = self.checker
        elements = examples.element_count(checker.case.arguments, example.sizes)
        if not (self.on_device or fits_on_host(elements)):
            raise MemoryError
        try:
            with within_memory(checker.case):
                return checker.through(None, [phase]).check(example)
        except Fault as fault:
            self.shrink_and_fail(fault, example)

    def _check_sparsely(self, phase: str, placement: Placement, example: Example) -> ExampleSummary:
        try:
            return self._check_among_zeros(phase, placement, example)
        except _NotAmongZeros:
            return self._check_drawn(phase, example)

    def _check_among_zeros(
        self, phase: str, placement: Placement, large: Example
    ) -> ExampleSummary:
        checker = self.checker
        small = Example(placement.small, checker.seed)

        def check(implementation: Implementation) -> ExampleSummary:
            among_zeros = KernelAmongZeros(checker, implementation, phase, placement, large.sizes)
            return checker.through(among_zeros, [phase]).check(small)

        try:
            summary = check(checker.case.kernel)
        except Fault as fault:
            traceback.clear_frames(fault.__traceback__)  # They hold the large tensors.
            _require_reference_to_pass(check, checker.oracles[phase].at_precision)
            if fault.tensor in placement.compared and (evidence := fault.evidence()):
                fault.place = placement.place(fault.tensor, evidence[0].shape, large.sizes)
            self.reporter.fail(fault, large, "a few rows of values among zeros")
        rows = " and ".join(
            f"{placement.small[dim.name]} along {dim.name}" for dim in placement.growing
        )
        names = ", ".join(sorted(placement.compared))
        text = f"{phase} at {describe_sizes(large.sizes)}: {names}, in rows among zeros ({rows})"
        return replace(summary, compared=[text])


class _NotAmongZeros(Exception):
    """At this size, the reference's own answer depends on the zeros or on a row's position."""


def _require_reference_to_pass(
    check: Callable[[Implementation], ExampleSummary], reference: Evaluator | None
) -> None:
    """If it does not fit, the trial at a smaller size has to do."""
    if isinstance(reference, Implementation):
        try:
            with suppress(MemoryError):
                check(reference)
        except (Fault, Discard):
            raise _NotAmongZeros from None


def _steps(arguments: Arguments, growing: Sequence[Dim], start: Sizes) -> list[Sizes]:
    """Ever larger sizes, ending with the largest. One lies just past where 32-bit offsets wrap."""
    top = {**start, **{dim.name: dim.nearest(dim.largest) for dim in growing}}
    steps: list[Sizes] = [top]
    while smaller := _divided(arguments, growing, steps[-1], _STEP, start):
        steps.append(smaller)
    if past_wrap := _just_past(arguments, growing, top, WRAPS[0], start):
        steps.append(past_wrap)
    possible = {repr(sizes): sizes for sizes in map(arguments.possible, steps)}
    return sorted(possible.values(), key=lambda sizes: examples.element_count(arguments, sizes))


def _divided(
    arguments: Arguments, growing: Sequence[Dim], sizes: Sizes, divisor: float, start: Sizes
) -> Sizes | None:
    """With the dimension that has grown most divided. None once that leads back to the start."""
    dim = max(growing, key=lambda dim: sizes[dim.name] / start[dim.name])
    size = max(dim.nearest(math.ceil(sizes[dim.name] / divisor)), start[dim.name])
    smaller = {**sizes, dim.name: size}
    return None if smaller in (start, sizes) else smaller


def _just_past(
    arguments: Arguments, growing: Sequence[Dim], top: Sizes, elements: int, start: Sizes
) -> Sizes | None:
    """Only if the largest sizes are far beyond, and so may not fit where these do."""
    largest = max(map(math.prod, arguments.shapes(top).values()), default=0)
    divisor = largest / elements / 1.01
    return _divided(arguments, growing, top, divisor, start) if divisor > 1.1 else None


def _expected_seconds(times: Sequence[tuple[int, float]], elements: int) -> float:
    """From the last two steps. The time is at least linear, and at most quadratic."""
    if not times:
        return 0.0
    last_elements, last_seconds = times[-1]
    exponent = 2.0
    if len(times) > 1 and last_elements > times[-2][0]:
        exponent = math.log(last_seconds / times[-2][1]) / math.log(last_elements / times[-2][0])
    return float(last_seconds * (elements / last_elements) ** min(max(exponent, 1.0), 2.0))
