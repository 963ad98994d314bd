"""Other values for the weights whose own would hide a fault in a cache."""

import math

import numpy as np

from pytest_dlbench.adapter import Array, is_fixed
from pytest_dlbench.checks import tolerance
from pytest_dlbench.checks.case import Case
from pytest_dlbench.checks.model.varied_weights import hides_faults, varied_weight
from pytest_dlbench.checks.stored_weights import as_stored
from pytest_dlbench.checks.tensor_names import is_parameter

# Weights are drawn at 0.02 whatever the width, so only a narrow model's are faint, and a larger one
# is not searched.
_MOST_PARAMETERS_WITH_FAINT_WEIGHTS = 2**24


def revealing_weights(case: Case, seed: int) -> dict[str, Array]:
    """Constant weights are varied, such as a new adapter's zeros, and faint ones are amplified."""
    timed = case.variable_values(case.timed)
    # A frozen weight counts as a buffer. Other buffers may have to agree with each other.
    weights = {
        name: timed[name]
        for name, variable in case.kernel.variables
        if is_parameter(name) or name.endswith(".weight")
        if tolerance.is_float(timed[name]) and not is_fixed(variable)
    }
    # A large weight is dear to read, and the check of the forward pass has looked at it.
    varied = {
        name: varied_weight(array, seed, name)
        for name, array in weights.items()
        if name in case.varied or (not as_stored(array) and hides_faults(array))
    }
    if sum(array.size for array in timed.values()) > _MOST_PARAMETERS_WITH_FAINT_WEIGHTS:
        return varied
    return varied | _amplified(weights | varied)


def _amplified(weights: dict[str, Array]) -> dict[str, Array]:
    """The matrices that shrink what they are given, each scaled up by a power of two.

    With a small random model's own, attention is all but uniform. A wrong key or position then
    changes its output by less than one rounding in bf16.
    """
    amplified = {}
    for name, array in weights.items():
        if array.ndim > 1:
            gain = tolerance.rms(np.asarray(array)) * math.sqrt(max(array.shape[-2:]))
            if 0 < gain < 1 / 2:
                amplified[name] = np.asarray(array) * np.float32(2 ** round(-math.log2(gain)))
    return amplified
