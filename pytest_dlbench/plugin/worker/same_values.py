"""Gives a test the same random weights and tensors in every worker."""

import random

import pytest

from pytest_dlbench import frameworks
from pytest_dlbench.plugin.items import VARIANT

_SEED = 0


class SameValues:
    """Seeds the global generators before a benchmark's fixtures. The test may seed them again.

    Otherwise each process would build another model, which would need a check of its own.
    """

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        import numpy as np

        variant = item.stash.get(VARIANT, None)
        # Ranks are meant to draw different values.
        if variant is None or variant.obstacle or variant.rank_layout:
            return
        frameworks.load(variant.cell.framework).seed(_SEED)
        random.seed(_SEED)  # Keras's initializers draw their seeds from it.
        np.random.seed(_SEED)
