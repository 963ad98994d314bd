"""Refuses what will not fit. Linux grants memory that it does not have, and later kills for it."""

from pytest_dlbench.checks.arguments import Arguments
from pytest_dlbench.checks.case import Case
from pytest_dlbench.checks.examples import Example
from pytest_dlbench.checks.model import survey
from pytest_dlbench.checks.model.passes import Passes
from pytest_dlbench.errors import OutOfMemory
from pytest_dlbench.report.units import size
from pytest_dlbench.timing import available_memory, memory_growth

# Each element of an argument is held as values, tensors and gradients on both sides, with an
# output and an upstream gradient to match, and the truth is in float64.
_CHECK_BYTES_PER_ELEMENT = 96
_UNCHECKED_BYTES_PER_ELEMENT = 16
# A weight in float64, its gradient in the framework and in NumPy, and a direction.
_CHECK_BYTES_PER_PARAMETER = 32
# More than any activation and its gradient take.
_BYTES_PER_ACTIVATION = 16


def _require(needed: float, what: str) -> None:
    if needed > (available := available_memory()):
        raise OutOfMemory(
            f"Would run out of memory: {what} about {size(needed)} on the host, "
            f"and {size(available)} is available.\nUse smaller sizes."
        )


def require_for_arguments(arguments: Arguments, checked: bool) -> None:
    count = survey.elements(arguments, arguments.timed_sizes)
    each = _CHECK_BYTES_PER_ELEMENT if checked else _UNCHECKED_BYTES_PER_ELEMENT
    _require(count * each, f"arguments of {count:,} elements need")


def require_for_parameters(case: Case) -> None:
    count = case.parameters
    _require(count * _CHECK_BYTES_PER_PARAMETER, f"checking {count:,} parameters needs")


def require_for_optimizer(count: int, checked: bool) -> None:
    each = _CHECK_BYTES_PER_ELEMENT if checked else _CHECK_BYTES_PER_PARAMETER
    _require(count * each, f"an optimizer of {count:,} weights needs")


def for_activations(case: Case, found: survey.Survey, phase: str) -> bool:
    """Whether there is also room for a forward pass in float64. A GPU says for itself if not."""
    arguments, each = case.arguments, max(found.activations, 1.0) * _BYTES_PER_ACTIVATION
    count = survey.elements(arguments, arguments.timed_sizes)
    if case.cell.device != "cpu" or count * each < available_memory():
        return True
    # The bound is loose, so measure a batch that surely fits, and scale it up.
    example = Example(survey.shrunk(arguments, available_memory() / each / 4), 0)
    passes = Passes(case)
    given, request = case.values(example), passes.request(example, phase)
    passes.as_timed.load(given, request)
    grown = memory_growth(lambda: passes.run(passes.as_timed, given, request))
    gradients = 8 * case.parameters if request.sources else 0
    needed = max(grown - gradients, 0) * count / survey.elements(arguments, example.sizes)
    _require(needed + gradients, f"judging by a smaller batch, its {phase} pass needs")
    return 4 * needed < available_memory()
