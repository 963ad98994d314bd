"""Shows on a call's real values that the oracle gives the same in slices as for more rows at once.

The trials in `separability` cannot: clipping by the global norm, say, may set in only at full size.
"""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from pytest_dlbench.checks import tolerance
from pytest_dlbench.checks.device_measures import DeviceMeasures
from pytest_dlbench.checks.implementation import Implementation
from pytest_dlbench.checks.kernel.oracle import Oracle, WithoutGradients
from pytest_dlbench.checks.large.memory import within_memory
from pytest_dlbench.checks.large.sliced_call import SlicedCall, Sums, Tensors
from pytest_dlbench.checks.large.slicing import Slice
from pytest_dlbench.checks.numpy_reference import NumPyReference
from pytest_dlbench.checks.precision import FORMATS
from pytest_dlbench.checks.request import Evaluator
from pytest_dlbench.host_memory import available_memory

# The oracle runs in fp32 here, and may take so much for each element of the arguments, and a
# gigabyte more. That is enough for unfused code, and keeps out the scores of long attention.
_BYTES_PER_ELEMENT = 48
_SPARE_BYTES = 2**30
_SHARE_OF_MEMORY = 0.25
# If the whole does not fit, a slice is held against one with this many times its rows.
_WIDER = 8


class RowsDependOnEachOther(Exception):
    """The oracle's slices do not make up its answer for the whole."""


def require_independent_rows(
    call: SlicedCall, oracle: Oracle, truths: Mapping[Slice, Tensors], sums: Sums
) -> None:
    """Raise `RowsDependOnEachOther` unless these slices' truths, and these totals, hold.

    The call's request says whether gradients count. What does not fit, or raises, shows nothing.
    """
    oracle = _in_fp32(oracle)
    whole = call.slicing.whole(call.shapes)
    if answer := answer_if_cheap(call, oracle, whole):
        for part, truth in truths.items():
            _require_same(call, oracle, _cut(call, answer, whole, part), truth)
        for name, part in sums.places:
            if name in answer:
                total = call.slicing.cut(name, answer[name], part)
                _require_same(call, oracle, {name: total}, sums.total(name, part))
        return
    for part, truth in truths.items():
        wider = _wider(call, part)
        _require_same(
            call, oracle, _cut(call, answer_if_cheap(call, oracle, wider), wider, part), truth
        )


def _in_fp32(oracle: Oracle) -> Oracle:
    def narrowed(evaluator: Evaluator) -> Evaluator:
        if isinstance(evaluator, WithoutGradients):
            return WithoutGradients(narrowed(evaluator.reference))
        assert isinstance(evaluator, Implementation | NumPyReference)
        return replace(evaluator, dtype="fp32") if evaluator.dtype == "fp64" else evaluator

    outputs = narrowed(oracle.outputs)
    gradients = outputs if oracle.gradients is oracle.outputs else narrowed(oracle.gradients)
    return replace(oracle, outputs=outputs, gradients=gradients)


def answer_if_cheap(call: SlicedCall, oracle: Oracle, part: Slice) -> Tensors:
    """It is empty if the oracle raises, or needs far more memory than the arguments take."""
    rows = [stop - start for start, stop in part.rows]
    most_bytes = _SPARE_BYTES + _BYTES_PER_ELEMENT * call.slicing.slice_elements(call.shapes, rows)
    if (
        call.case.cell.device == "cpu"
        and most_bytes > _SPARE_BYTES + _SHARE_OF_MEMORY * available_memory()
    ):
        return {}
    with suppress(Exception), within_memory(call.case, _SHARE_OF_MEMORY, most_bytes):
        return call.answer(oracle, part)
    return {}


def _wider(call: SlicedCall, part: Slice) -> Slice:
    (start, stop), *others = part.rows
    reach = (stop - start) * _WIDER // 2
    length = call.slicing.axes[0].length(call.shapes)
    return Slice(((max(start - reach, 0), min(stop + reach, length)), *others))


def _cut(call: SlicedCall, answer: Tensors, wider: Slice, part: Slice) -> Tensors:
    """Of the tensors that have their own rows."""
    pairs = zip(part.rows, wider.rows, strict=True)
    within = Slice(tuple((start - first, stop - first) for (start, stop), (first, _) in pairs))
    slicing = call.slicing
    return {n: slicing.cut(n, t, within) for n, t in answer.items() if not slicing.is_summed(n)}


def _require_same(call: SlicedCall, oracle: Oracle, got: Tensors, truth: Tensors) -> None:
    measures = DeviceMeasures(call.adapter, call.case.cell.device)
    floor = FORMATS[oracle.outputs.dtype].floor
    for name in got.keys() & truth.keys():
        if tuple(got[name].shape) != tuple(truth[name].shape):
            raise RowsDependOnEachOther
        magnitude = measures.magnitude(truth[name])
        if math.isfinite(magnitude.size):
            errors = measures.errors(got[name], truth[name], magnitude.size or 1, magnitude.density)
            if errors.excess(tolerance.allowance(floor, tolerance.Errors())) > 1:
                raise RowsDependOnEachOther
