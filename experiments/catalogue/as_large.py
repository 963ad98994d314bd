"""Sends small operators down the paths that are meant for large ones."""

from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

from pytest_dlbench.checks import thresholds


def as_large() -> AbstractContextManager[Any]:
    """Inside, 64 rows of 256 stay on the device and are cut into 32 slices."""
    return mock.patch.multiple(
        thresholds,
        ON_DEVICE=2**9,
        IN_BLOCKS=2**12,
        AMONG_ZEROS=2**15,
        HOST_EXAMPLE=2**11,
        PIECE_ON_CPU=2**10,
    )
