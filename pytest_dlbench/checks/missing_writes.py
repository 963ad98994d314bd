"""What the reference writes into its arguments or its state, and the code under test does not."""

import numpy as np

from pytest_dlbench.adapter import Array
from pytest_dlbench.checks.case import Case
from pytest_dlbench.checks.faults import Fault
from pytest_dlbench.checks.request import Values
from pytest_dlbench.checks.tensor_names import is_output, is_write, written_path


def unwritten(case: Case, values: Values, got: Values, truth: Values) -> dict[str, Array]:
    """For each write that only the truth makes, the values that the call left there unchanged.

    Raises `Fault` if it left nothing there that could be compared.
    """
    unchanged = {}
    for name in filter(is_write, truth.keys() - got.keys()):
        path = written_path(name)
        if path in case.trainable or _is_working_memory(case, name, truth):
            continue
        if path not in values or values[path].shape != truth[name].shape:
            detail = "the reference changes it, and the call does not"
            raise Fault(f"{path} was not written", detail, tensor=name)
        unchanged[name] = values[path]
    return unchanged


def _is_working_memory(case: Case, name: str, truth: Values) -> bool:
    """A reference may work in its argument's memory, as an in-place activation does."""
    path = written_path(name)
    slot = next((slot for slot in case.arguments.slots if slot.name == path), None)
    if slot is None or slot.in_object:
        return False
    if slot.spec is not None and path not in case.arguments.inplace:
        return True
    returned = (array for output, array in truth.items() if is_output(output))
    return any(np.array_equal(array, truth[name]) for array in returned)
