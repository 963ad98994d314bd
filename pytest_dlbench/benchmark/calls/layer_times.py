"""The time of each layer within a model.

The model runs part by part, and waits for the device between parts. So the times show where the
work is, and their sum is not the model's time, least of all a compiled one's.
"""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from pytest_dlbench.adapter import Part, PartHook, Tensor
from pytest_dlbench.checks import Boundary, BoundaryHook, Case, Passes
from pytest_dlbench.results.records import LayerTime

_PASSES = 5


def time_layers(case: Case, call: Callable[[PartHook], None] | None = None) -> list[LayerTime]:
    """Of the test's phase. For `train` that is both passes, without the loss and the optimizer.

    Args:
        call: Makes another call in the place of the model's passes, with a hook on its parts.
    """
    call = call or partial(_run_passes, case)
    _time_once(case, call)  # A warm-up.
    runs = [_time_once(case, call) for _ in range(_PASSES)]
    return [
        LayerTime(part.name, part.kind, statistics.median(run[part] for run in runs))
        for part in runs[0]
        if part is not None
    ]


def _time_once(case: Case, call: Callable[[PartHook], None]) -> dict[Part | None, float]:
    """The time between two boundaries goes to the part whose code ran between them."""
    adapter = case.adapter
    phase = case.cell.phase
    timer = adapter.timer(case.cell.device)
    seconds: dict[Part | None, float] = defaultdict(float)
    last_boundary: dict[str, float] = {}

    def cross(part: Part | None, direction: str, tensor: Tensor) -> Tensor:
        timer(lambda: tensor)  # This waits for the device.
        now = time.perf_counter()
        if direction in last_boundary and phase in (direction, "train"):
            seconds[part] += now - last_boundary[direction]
        onward = adapter.copy(tensor) if direction == "forward" else tensor
        timer(lambda: onward)
        last_boundary[direction] = time.perf_counter()
        return onward

    def on_value(boundary: Boundary, tensor: Tensor) -> Tensor:
        return cross(boundary.computed_by, "forward", tensor)

    def on_gradient(boundary: Boundary, tensor: Tensor) -> Tensor:
        return cross(boundary.used_by, "backward", tensor)

    call(BoundaryHook(case, on_value, on_gradient))
    return seconds


def _run_passes(case: Case, hook: PartHook) -> None:
    passes = Passes(case)
    request = passes.request(case.timed, case.cell.phase)
    if request.sources:
        # With a gradient for the data, the first layer's backward pass has an end that is seen.
        data = [slot.name for slot in case.arguments.slots if slot.floating]
        request = replace(request, sources=tuple(dict.fromkeys([*data, *request.sources])))
    passes.run(passes.as_timed, case.values(case.timed), request, hook)
