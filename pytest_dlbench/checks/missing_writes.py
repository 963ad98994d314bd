"""What the reference writes into its arguments or its state, and the code under test does not."""

import numpy as np

from pytest_dlbench.adapter import Array
from pytest_dlbench.checks.case import Case
from pytest_dlbench.checks.faults import Fault
from pytest_dlbench.checks.request import Values
from pytest_dlbench.checks.tensor_names import is_output, is_write, written_path


def unwritten(case: Case, values: Values, got: Values, truth: Values) -> dict[str, Array]:
    """What the truth writes and the kernel does not, with the values that the kernel left there.

    Raises `Fault` if it left none.
    """
    slots = {slot.name: slot for slot in case.arguments.slots}
    returned = [array for name, array in truth.items() if is_output(name)]
    left = {}
    for name in filter(is_write, truth.keys() - got.keys()):
        path = written_path(name)
        slot = slots.get(path)
        if slot and not slot.in_object:
            # A reference may work in its argument's memory, as an in-place activation does.
            is_scratch = slot.spec is not None and path not in case.arguments.inplace
            if is_scratch or any(np.array_equal(array, truth[name]) for array in returned):
                continue
        if path in case.trainable:
            continue
        if path not in values or values[path].shape != truth[name].shape:
            detail = "the reference changes it, and the call does not"
            raise Fault(f"{path} was not written", detail, tensor=name)
        left[name] = values[path]
    return left
