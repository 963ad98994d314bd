"""The time of each layer within a model.

The model runs part by part, and waits for the device between parts. So the times show where the
work is, and their sum is not the model's time, least of all a compiled one's.
"""

import statistics
import time
from collections import defaultdict
from dataclasses import replace

from pytest_dlbench.adapter import Part, Tensor
from pytest_dlbench.checks.case import Case
from pytest_dlbench.checks.model.passes import Boundary, BoundaryHook, Passes
from pytest_dlbench.results.records import LayerTime

_PASSES = 5


def of(case: Case) -> list[LayerTime]:
    """Of the test's phase. For `train` that is both passes, without the loss and the optimizer."""
    runs = [_once(case) for _ in range(1 + _PASSES)][1:]
    return [
        LayerTime(part.name, part.kind, statistics.median(run[part] for run in runs))
        for part in runs[0]
        if part is not None
    ]


def _once(case: Case) -> dict[Part | None, float]:
    adapter, phase, passes = case.adapter, case.cell.phase, Passes(case)
    timer = adapter.timer(case.cell.device)
    seconds: dict[Part | None, float] = defaultdict(float)
    since: dict[bool, float] = {}

    def lap(part: Part | None, backward: bool, tensor: Tensor) -> Tensor:
        timer(lambda: tensor)
        now = time.perf_counter()
        if backward in since and (backward or phase != "backward"):
            seconds[part] += now - since[backward]
        onward = tensor if backward else adapter.copy(tensor)
        timer(lambda: onward)
        since[backward] = time.perf_counter()
        return onward

    def forward(point: Boundary, tensor: Tensor) -> Tensor:
        return lap(point.computed_by, False, tensor)

    def backward(point: Boundary, tensor: Tensor) -> Tensor:
        return lap(point.used_by, True, tensor)

    # With a gradient for the data, the first layer's backward pass has an end that can be seen.
    request = passes.request(case.timed, phase)
    data = [slot.name for slot in case.arguments.slots if slot.floating]
    if request.sources:
        request = replace(request, sources=tuple(dict.fromkeys([*data, *request.sources])))
    passes.run(
        passes.as_timed, case.values(case.timed), request, BoundaryHook(case, forward, backward)
    )
    return seconds
