"""What JAX does differently on a GPU."""

import jax
import pytest

from pytest_dlbench import Input


@pytest.mark.dlbench(frameworks="jax", phases="forward")
def test_memory(dlbench, dl_size, is_rehearsal):
    """The check has had a far higher peak, which JAX cannot forget."""
    side = dl_size.pick(8, 4096)
    timing = dlbench(jax.jit(jax.numpy.sin), Input(side, side)).timing
    assert timing.conditions.threads == 1
    if not is_rehearsal:
        # JAX's allocator may hand out a block of up to twice the size of the output.
        assert 0.95 <= timing.peak_memory / (2 * 4 * side**2) <= 1.5
