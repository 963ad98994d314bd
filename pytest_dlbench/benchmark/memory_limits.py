"""Refuses what will not fit. Linux grants memory that it does not have, and later kills for it."""

from pytest_dlbench.checks import (
    HOST_BYTES_PER_ELEMENT,
    Arguments,
    Case,
    Example,
    Passes,
    Survey,
    element_count,
    with_smaller_batch,
)
from pytest_dlbench.errors import OutOfMemory
from pytest_dlbench.host_memory import available_memory
from pytest_dlbench.report.units import size
from pytest_dlbench.settings import Cell
from pytest_dlbench.timing import memory_growth

_UNCHECKED_BYTES_PER_ELEMENT = 16
# A weight in float64, its gradient in the framework and in NumPy, and a direction.
_CHECK_BYTES_PER_PARAMETER = 32
# A weight that is not copied has only its timed tensor and that one's gradient.
_TIMED_TENSORS = 2
# The largest of those is in float64 beside its gradient, or in NumPy twice, while it is used.
_BYTES_PER_WIDENED_PARAMETER = 16
# More than any activation and its gradient take.
_BYTES_PER_ACTIVATION = 16
# A parameter's gradient in fp32, in the framework and in NumPy.
_GRADIENT_BYTES_PER_PARAMETER = 8
# The batch that is measured is bound to take at most this share of the memory.
_MEASURED_SHARE = 0.25
# Float64 is up to four times as wide as the timed precision.
_FP64_FACTOR = 4


def _require(needed: float, what: str, advice: str = "Use smaller sizes.") -> None:
    if needed > (available := available_memory()):
        raise OutOfMemory(
            f"Would run out of memory: {what} about {size(needed)} on the host, "
            f"and {size(available)} is available.\n{advice}"
        )


def require_to_hold(arguments: Arguments, cell: Cell) -> None:
    """The arguments, and a result or a gradient of their size. A GPU says so for itself."""
    if cell.device == "cpu":
        count = element_count(arguments, arguments.timed_sizes)
        each = 2 * (4 if cell.dtype == "fp32" else 2)
        _require(count * each, f"arguments of {count:,} elements need")


def require_for_arguments(arguments: Arguments, checked: bool) -> None:
    """For those that go by way of the host."""
    count = element_count(arguments, arguments.timed_sizes)
    each = HOST_BYTES_PER_ELEMENT if checked else _UNCHECKED_BYTES_PER_ELEMENT
    _require(count * each, f"arguments of {count:,} elements need")


def require_for_parameters(case: Case) -> None:
    """The check of a training step holds every gradient and update in NumPy."""
    count = case.parameters
    stored = {name: case.initial[name].size for name in case.sketches}
    if case.cell.phase == "train":
        stored = {}
    copied = sum(case.initial[name].size for name in case.trainable if name not in stored)
    needed = copied * _CHECK_BYTES_PER_PARAMETER
    needed += max(stored.values(), default=0) * _BYTES_PER_WIDENED_PARAMETER
    if case.cell.device == "cpu":
        needed += sum(stored.values()) * _TIMED_TENSORS * case.cell.element_bytes
    _require(needed, f"checking {count:,} parameters needs")


def require_to_build(count: int) -> None:
    """A model is built in fp32 on the host, and the values that are timed are a copy."""
    _require(count * 2 * 4, f"a model of {count:,} parameters needs", "Choose a smaller model.")


def require_for_optimizer(count: int, checked: bool) -> None:
    each = HOST_BYTES_PER_ELEMENT if checked else _CHECK_BYTES_PER_PARAMETER
    _require(count * each, f"an optimizer of {count:,} weights needs")


def require_for_activations(case: Case, survey: Survey) -> bool:
    """Returns whether a forward pass in float64 fits too. A GPU says for itself if it does not."""
    arguments = case.arguments
    phase = case.cell.phase
    each = max(survey.activations, 1.0) * _BYTES_PER_ACTIVATION
    count = element_count(arguments, arguments.timed_sizes)
    if case.cell.device != "cpu" or count * each < available_memory():
        return True
    # The bound is loose, so measure a batch that surely fits, and scale it up.
    most_elements = _MEASURED_SHARE * available_memory() / each
    example = Example(with_smaller_batch(arguments, most_elements), 0)
    passes = Passes(case)
    given = case.values(example)
    request = passes.request(example, phase)
    passes.as_timed.load(given, request)
    grown = memory_growth(lambda: passes.run(passes.as_timed, given, request))
    gradients = _GRADIENT_BYTES_PER_PARAMETER * case.parameters if request.sources else 0
    needed = max(grown - gradients, 0) * count / element_count(arguments, example.sizes)
    _require(needed + gradients, f"judging by a smaller batch, its {phase} pass needs")
    return _FP64_FACTOR * needed < available_memory()
