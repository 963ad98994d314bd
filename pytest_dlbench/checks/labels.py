"""A result must not say bf16 or cuda0 of work that was done in fp32 or on the CPU."""

import math
from collections.abc import Iterable
from typing import Any

from pytest_dlbench.adapter import FLOATS, Part, Shape, TensorInfo
from pytest_dlbench.checks.arguments import tree
from pytest_dlbench.checks.case import Case
from pytest_dlbench.checks.model.passes import Passes
from pytest_dlbench.checks.precision import FORMATS
from pytest_dlbench.checks.request import Outcome
from pytest_dlbench.errors import DlbenchError

# Summing over an axis of two or more leaves at most half of the elements.
_LEAST_REDUCTION = 2


def require_true_label(case: Case, outcome: Outcome, output_dtype: str | None) -> None:
    """Refuse a call whose outputs are not on the test's device or not in its dtype."""
    if output_dtype is None and case.kernel.mixed:
        output_dtype = "bf16"
    _require_device(case.cell.device, outcome)
    outputs = _float_outputs(outcome)
    try:
        require_dtype(case.cell.dtype, output_dtype, outputs, _cast_shapes(case))
    except DlbenchError:
        # A model often widens its logits for the loss, after all its work is done.
        narrow = [info for info in outputs if not _is_wider(info.dtype, case.cell.dtype)]
        if len(narrow) == len(outputs) or not _layers_keep_the_dtype(case):
            raise
        require_dtype(case.cell.dtype, output_dtype, narrow, _cast_shapes(case))


def _layers_keep_the_dtype(case: Case) -> bool:
    """Whether most of the layers that hold weights return the test's dtype."""
    keeps: dict[Part, bool] = {}

    def watch(part: Part, entering: bool, held: Any) -> Any:
        if part.variables and not entering:
            found = [leaf.value for leaf in tree.leaves(case.adapter, held)]
            dtypes = {case.adapter.describe(t).dtype for t in found if case.adapter.is_tensor(t)}
            keeps[part] = case.cell.dtype in dtypes
        return held

    if case.parts:
        passes = Passes(case)
        example = case.timed_on_host
        passes.run(passes.as_timed, case.values(example), passes.request(example, "forward"), watch)
    return sum(keeps.values()) > len(keeps) / 2


def _is_wider(dtype: str, other: str) -> bool:
    return FORMATS[dtype].epsilon < FORMATS[other].epsilon


def returned_dtype(output_dtype: str | None, outputs: Iterable[TensorInfo]) -> str:
    """The declared dtype if an output has it, or else fp64, so that it loosens no tolerance."""
    if output_dtype and any(info.dtype == output_dtype for info in outputs):
        return output_dtype
    return "fp64"


def _require_device(device: str, outcome: Outcome) -> None:
    devices = {info.device for info in outcome.infos.values()}
    if devices and device not in devices:
        raise DlbenchError(
            f"The test is labelled {device}, but the call returned tensors on "
            f"{', '.join(sorted(devices))}. Leave the device to dlbench, or use dl_device.native."
        )


def _float_outputs(outcome: Outcome) -> list[TensorInfo]:
    """Those in objects count only if there are no others, as a table there may have any dtype."""
    plain = [info for name, info in outcome.infos.items() if name not in outcome.in_objects]
    return [info for info in plain or outcome.infos.values() if info.dtype in FLOATS]


def _cast_shapes(case: Case) -> list[Shape]:
    """The shapes of the arguments and variables that are cast to the test's dtype."""
    shapes = [slot.shape(case.timed.sizes) for slot in case.arguments.slots if slot.dtype is None]
    return shapes + [array.shape for array in case.initial.values() if array.dtype.kind == "f"]


def require_dtype(
    dtype: str, output_dtype: str | None, outputs: list[TensorInfo], cast_shapes: list[Shape]
) -> None:
    """`outputs` are the floats that a call returned, and `cast_shapes` those that it was given."""
    if not cast_shapes and dtype != "fp32" and all(info.dtype != dtype for info in outputs):
        raise DlbenchError(
            f"The test is labelled {dtype}, but no argument, parameter or output is. "
            "Pass the tensors as arguments, so that dlbench can cast them."
        )
    others = [info for info in outputs if info.dtype not in (dtype, output_dtype)]
    some_match = len(others) < len(outputs)
    for info in others:
        # A loss or a statistic is often returned in a wider type than it was computed from.
        is_wider = _is_wider(info.dtype, dtype)
        if not (is_wider and (some_match or _is_reduction(info.shape, cast_shapes))):
            raise DlbenchError(
                f"The test is labelled {dtype}, but the call returned {info.dtype}. Remove "
                f"the cast, or pass output_dtype={info.dtype!r} if it is part of the operator."
            )


def _is_reduction(output: Shape, inputs: list[Shape]) -> bool:
    if not inputs:
        return False
    return not output or math.prod(output) * _LEAST_REDUCTION <= max(map(math.prod, inputs))
