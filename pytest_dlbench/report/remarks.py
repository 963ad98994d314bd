"""What a table says about a result, beside its numbers."""

import statistics
from collections.abc import Iterator

from pytest_dlbench.compare import memory
from pytest_dlbench.report import distributed, labels, training, units
from pytest_dlbench.results.records import (
    ENERGY_NEEDS_FIXTURE,
    ENERGY_NOT_REQUESTED,
    Decoding,
    Identity,
    Result,
    Timing,
)
from pytest_dlbench.settings import INFERENCE_PHASES

_CACHES = "is quicker on values that it has seen, so it was timed on new ones"
# The precisions whose tensors have a dtype of another name.
_DTYPES = {"tf32": "fp32", "autocast": "bf16"}
_LONG_NAMES = {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32", "float64": "fp64"}
_MEAN_WORTH_NOTING = 1.5


def about(result: Result, timing: Timing) -> Iterator[str]:
    """Everything, for a result's full row."""
    yield from figures(result, timing)
    yield from caveats(result, timing)
    if timing.host is not None:
        host = f"host {units.seconds(timing.host)} a call"
        yield labels.joined(", ", labels.cache_state(result.identity), host)
    for rival in timing.rivals:
        theirs = units.estimated_seconds(rival.median)
        yield f"speed-up {units.ratio(rival.speedup)} over {rival.name}, which takes {theirs}"
    for untimed in timing.untimed_rivals:
        yield f"{untimed.name} ({untimed.outcome}): {untimed.reason}"


def figures(result: Result, timing: Timing) -> Iterator[str]:
    """What stays with its row: that it is unchecked, and what only some benchmarks measure."""
    if result.check is None:
        yield "UNCHECKED"
    if result.decoding:
        yield _on_decoding(result.decoding, timing)
    if timing.percentiles:
        tail = (f"{name} {units.seconds(value, 3)}" for name, value in timing.percentiles.items())
        yield f"latency: {', '.join(tail)}"
    yield from _on_long_runs(timing)
    if result.training:
        yield from training.sentences(result.training)
    if result.distributed:
        yield from distributed.sentences(result.distributed)
    if result.trace:
        yield f"trace: {result.trace}"


def caveats(result: Result, timing: Timing) -> Iterator[str]:
    """Reasons to take its check or its time with care."""
    if result.check:
        yield from result.check.left_out
        yield from result.check.rounding
    yield from _on_dtypes(result.identity)
    yield from _on_dtype_parameters(result)
    yield from _on_unequal_gradients(result, timing)
    yield from _on_noise(timing)
    yield from _on_repetition(timing)
    yield from _on_slow_calls(timing)
    yield from _on_the_roofline(result)
    yield from _on_throttling(timing)


def _on_decoding(decoding: Decoding, timing: Timing) -> str:
    seconds = units.estimated_seconds(timing.median)
    if decoding.time_to_first_token:
        time = f"{seconds} to the first token after {decoding.depth:,}"
    else:
        time = f"{seconds} a token at depth {decoding.depth:,}"
    rate = decoding.tokens / timing.median.value
    tokens = units.rate(rate, min(units.digits(rate, timing.median.margin), 3))
    cache = units.size(decoding.cache_bytes)
    return f"{time}, {tokens} tokens/s at batch {decoding.batch:,}, cache {cache}"


def _on_dtypes(identity: Identity) -> Iterator[str]:
    """Says so if none of the floats that it returns is in the benchmark's precision."""
    returned = {output.partition("[")[0] for output in identity.outputs.values()}
    floats = {dtype for dtype in returned if dtype.startswith(("fp", "bf"))}
    if floats and _DTYPES.get(identity.precision, identity.precision) not in floats:
        yield f"returns {', '.join(sorted(floats))}"


def _on_dtype_parameters(result: Result) -> Iterator[str]:
    """A test's own tensors are cast to its precision, whatever dtype a parameter gave them."""
    given = {text.partition("[")[0] for text in result.identity.inputs.values()}
    values = result.parametrization.values if result.parametrization else {}
    for name, value in values.items():
        dtype = _LONG_NAMES.get(str(value).rpartition(".")[2])
        if dtype and given and dtype not in given:
            yield (
                f"no input is {dtype}, although {name} is {value}. Tensors are cast to the test's "
                "precision, so choose that with the marker's precisions="
            )


def _on_unequal_gradients(result: Result, timing: Timing) -> Iterator[str]:
    ours = result.parameters or 0
    for rival in timing.rivals:
        if result.identity.phase not in INFERENCE_PHASES and rival.parameters not in (None, ours):
            yield (
                f"{rival.name} has {rival.parameters:,} trainable parameters and this code has "
                f"{ours:,}, so they may not compute the same gradients"
            )


def _on_noise(timing: Timing) -> Iterator[str]:
    if any(measurement.disturbed for measurement in timing.measurements):
        yield "other processes held up nearly every sample, so this time is too long"
    if not all(measurement.steady for measurement in timing.measurements):
        yield "the time was still drifting"


def _on_repetition(timing: Timing) -> Iterator[str]:
    """What shows only in many calls: a cache, a stall or a leak."""
    if timing.caches_values:
        yield f"it {_CACHES}"
    yield from (f"{rival.name} {_CACHES}" for rival in timing.rivals if rival.caches_values)
    stalled = next((one for one in timing.measurements if one.stall), None)
    if stalled and (stall := stalled.stall):
        every = str(stall.every) if stall.regular else f"about {stall.every}"
        includes = "includes" if stalled.calls_per_sample >= stall.every else "leaves out"
        yield (
            f"one call in {every} stalls for {units.seconds(stall.seconds)}, "
            f"which adds {stall.share:.0%} to the mean; the median {includes} that"
        )
    retained = {"": timing.retained_memory, " on the device": timing.retained_device_memory}
    for where, size in retained.items():
        if size and memory.is_leak(size):
            yield f"each call keeps {units.size(size)}{where} for good"


def _on_slow_calls(timing: Timing) -> Iterator[str]:
    mean = statistics.fmean(timing.samples)
    if mean > _MEAN_WORTH_NOTING * timing.median.value:
        yield f"some calls are far slower than the median: the mean is {units.seconds(mean)}"


def _on_the_roofline(result: Result) -> Iterator[str]:
    if (roof := result.roofline) and roof.impossible:
        yield (
            f"FASTER THAN POSSIBLE: {roof.share:.2g} times the device's measured {roof.bound} "
            "ceiling. Either the work is overstated, or some of it is not being done or waited for"
        )


def _on_throttling(timing: Timing) -> Iterator[str]:
    if any(measurement.slowed for measurement in timing.measurements):
        yield "the card was throttled throughout, so this time is too long"
    elif dropped := sum(measurement.throttled or 0 for measurement in timing.measurements):
        yield f"throttled samples dropped: {dropped}"
    if timing.telemetry and timing.telemetry.other_processes:
        yield f"other processes on the card: {timing.telemetry.other_processes}"


def _on_long_runs(timing: Timing) -> Iterator[str]:
    """The energy of a call, and how its time held up under sustained load."""
    why_no_energy = timing.missing.get("energy")
    if timing.energy:
        yield f"energy {timing.energy:.3g} J a call"
    elif why_no_energy not in (None, ENERGY_NOT_REQUESTED, ENERGY_NEEDS_FIXTURE):
        yield f"no energy: {why_no_energy}"
    if sustained := timing.sustained:
        lasted = units.seconds(sustained.seconds)
        text = f"after {lasted} without a pause: {sustained.slowdown:+.1%} in time"
        if timing.telemetry and timing.telemetry.throttle_reasons:
            text += f" ({', '.join(timing.telemetry.throttle_reasons)})"
        yield text
