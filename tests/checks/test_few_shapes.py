"""The shorter plan of a framework that compiles each shape still shows faults of every kind."""

import numpy as np
import pytest

from pytest_dlbench import CheckFailed, Dim, Input, check
from pytest_dlbench.checks import search

jax = pytest.importorskip("jax")
jnp = jax.numpy

# Square, and whole blocks, so that the timed shape shows none of the faults.
MATRIX = Input(Dim("rows", 256), Dim("width", 256))
BLOCK = 128


def row_max(x):
    return x.max(-1)


def with_gradient(forward, backward):
    fn = jax.custom_vjp(forward)
    fn.defvjp(lambda x: (forward(x), x), lambda x, upstream: (backward(upstream, x),))
    return fn


def tail_dropped(axis):
    def backward(upstream, x):
        size = x.shape[axis]
        kept = np.indices(x.shape)[axis] < (size // BLOCK * BLOCK or size)
        return upstream * jnp.cos(x) * kept

    return with_gradient(jnp.sin, backward), jnp.sin


def lone_line_skipped(axis):
    def backward(upstream, x):
        is_lone_line = x.shape[axis] == 1 and x.size > 1
        return upstream * jnp.cos(x) * (not is_lone_line)

    return with_gradient(jnp.sin, backward), jnp.sin


FAULTS = {
    "tail of a block of rows": tail_dropped(0),
    "tail of a block of columns": tail_dropped(1),
    "size 1 in the rows": lone_line_skipped(0),
    "size 1 in the columns": lone_line_skipped(1),
    "transpose hidden by a square": (lambda x: x.sum(1) / len(x), lambda x: x.mean(1)),
    "ties": (with_gradient(row_max, lambda g, x: g[:, None] * (x == row_max(x)[:, None])), row_max),
}


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_in_jax_is_caught(name, seed, monkeypatch):
    monkeypatch.setattr(search, "SHRINK_SECONDS", 0)
    kernel, reference = FAULTS[name]
    with pytest.raises(CheckFailed, match=r"is wrong|not a valid subgradient") as failed:
        check(kernel, MATRIX, reference=reference, framework="jax", seed=seed)
    assert "rows=256, width=256" not in str(failed.value)


def test_jax_sees_few_shapes():
    shapes = set()

    def kernel(x):
        shapes.add(x.shape)
        return jnp.sin(x)

    check(kernel, MATRIX, reference=np.sin, framework="jax", seed=0)
    assert len(shapes - {(256, 256)}) <= 6


def test_what_jax_compiled_quickly_is_not_used_afterwards():
    from jax._src import compiler

    from pytest_dlbench.frameworks.jax import compiling

    traces = []
    kernel = jax.jit(lambda x: traces.append(x.shape) or x + 1)
    usual = compiler.get_compile_options
    with compiling.quickly():
        kernel(np.ones(3))
        kernel(np.ones(3))
    kernel(np.ones(3))
    assert len(traces) == 2
    assert compiler.get_compile_options is usual
