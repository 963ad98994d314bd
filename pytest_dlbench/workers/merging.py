"""Results of one benchmark from several processes."""

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import replace

from pytest_dlbench.results import estimates
from pytest_dlbench.results.records import Result


def merge(results: Sequence[Result]) -> Result:
    """One result from several processes. Each has its own bias, so it counts as one observation."""
    timings = [result.timing for result in results if result.timing]
    if len(timings) < 2:
        return results[0]
    first = timings[0]
    median = estimates.median([timing.median.value for timing in timings])

    def rescaled(rate: float | None) -> float | None:
        if rate is None:
            return None
        return rate * first.median.value / median.value

    def usual(sizes: Iterable[int | None]) -> int | None:
        known = [size for size in sizes if size is not None]
        return statistics.median_low(known) if known else None

    measurements = [measurement for timing in timings for measurement in timing.measurements]
    timing = replace(
        first,
        median=median,
        measurements=measurements,
        items_per_second=rescaled(first.items_per_second),
        flops_per_second=rescaled(first.flops_per_second),
        bytes_per_second=rescaled(first.bytes_per_second),
        peak_memory=usual(timing.peak_memory for timing in timings),
        retained_memory=usual(timing.retained_memory for timing in timings),
        retained_device_memory=usual(timing.retained_device_memory for timing in timings),
        workspace_memory=usual(timing.workspace_memory for timing in timings),
        caches_values=any(timing.caches_values for timing in timings) or first.caches_values,
        percentiles=estimates.percentiles(measurements) if first.percentiles else None,
    )
    result = replace(results[0], timing=timing)
    if result.decoding:
        return replace(result, decoding=result.decoding.timed(result.identity.phase, median.value))
    return result
