"""The eager model with other rounding errors, which shows whether its results can jump.

A router that rounds a near tie the other way sends a token to another expert. So one run of a
correct model can be far from float64 although another run is close.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from pytest_dlbench.adapter import Adapter, Tensor
from pytest_dlbench.checks import values
from pytest_dlbench.checks.implementation import Implementation
from pytest_dlbench.checks.precision import FORMATS

# A tie that tipped one run in four is missed in 1% of so many. Only a run that would fail pays.
_RUNS = 16


def jittered(model: Implementation, precision: str) -> Iterator[Implementation]:
    """Several times over, the model with a rounding added to each layer's output.

    That leaves a model with no such tie about as close to float64 as it was.
    """
    size = FORMATS[precision].epsilon / 2
    for seed in range(_RUNS):
        yield replace(model, jitter=partial(_moved, model.adapter, size, seed))


def _moved(adapter: Adapter, size: float, seed: int, boundary: int, tensor: Tensor) -> Tensor:
    array = adapter.to_numpy(tensor)
    rng = values.generator(seed, f"jitter at {boundary}")
    return adapter.refill(tensor, array * rng.uniform(1 - size, 1 + size, array.shape))
