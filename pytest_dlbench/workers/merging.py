"""Results of one benchmark from several processes."""

import statistics
from collections.abc import Sequence
from dataclasses import replace

from pytest_dlbench.records import Result
from pytest_dlbench.timing import estimates


def merge(results: Sequence[Result]) -> Result:
    """One result from several processes. Each has its own bias, so it counts as one observation."""
    first, timings = results[0], [result.timing for result in results if result.timing]
    if len(timings) < 2:
        return first
    median, one = estimates.median([timing.median.value for timing in timings]), timings[0]

    def rescaled(rate: float | None) -> float | None:
        return rate and rate * one.median.value / median.value

    peaks = [timing.peak_memory for timing in timings if timing.peak_memory]
    samples = [sample for timing in timings for sample in timing.samples]
    timing = replace(
        one,
        median=median,
        measurements=[m for timing in timings for m in timing.measurements],
        items_per_second=rescaled(one.items_per_second),
        flops_per_second=rescaled(one.flops_per_second),
        bytes_per_second=rescaled(one.bytes_per_second),
        peak_memory=statistics.median_low(peaks) if peaks else None,
        percentiles=one.percentiles and estimates.percentiles(samples),
    )
    return replace(first, timing=timing)
