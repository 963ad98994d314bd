"""Lets a large model run on the user's own weights, where it is seen to leave them alone."""

from collections.abc import Iterable

from pytest_dlbench.adapter import WeightAccess
from pytest_dlbench.checks.case import Case
from pytest_dlbench.checks.examples import Example
from pytest_dlbench.checks.faults import Fault
from pytest_dlbench.checks.model.passes import Passes
from pytest_dlbench.checks.stored_weights import as_stored


def share_weights_if_only_read(case: Case, example: Example, phases: Iterable[str]) -> None:
    """A model that raises when they cannot be written keeps a copy, as a small one does."""
    if not any(_is_as_timed(case, name) for name in case.sketches):
        return
    passes = Passes(case)
    case.set_weight_access(WeightAccess.READ_ONLY, case.sketches)
    try:
        for phase in phases:
            passes.run(passes.as_timed, case.values(example), passes.request(example, phase))
    except Fault:
        case.set_weight_access(WeightAccess.COPY, case.sketches)
    else:
        case.set_weight_access(WeightAccess.SHARED, case.sketches)


def _is_as_timed(case: Case, name: str) -> bool:
    stored = as_stored(case.initial[name])
    assert stored is not None
    info = case.adapter.describe(stored.values.source)
    return (info.dtype, info.device) == (case.cell.dtype, case.cell.device)
