"""Sending each gradient as its signs and one scale, in a byte for each element."""

import pytest
from torch import nn

from pytest_dlbench import compressors, datasets


@pytest.mark.dlbench(ranks=2, phases="train")
def test_signs(dlbench):
    signs = compressors.Pair(
        lambda gradient: (gradient > 0, gradient.abs().mean()),
        lambda payload, shape: (2 * payload[0] - 1) * payload[1],
        error_feedback=True,
    )
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10))
    dlbench.scheme(signs, model, datasets.digits(), epochs=10)
