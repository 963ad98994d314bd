"""The JAX workloads of `experiments.gate`. `gate_suite.py` explains `CALLS` and `MORE`."""

import jax
import jax.numpy as jnp
import pytest

from pytest_dlbench import Input

CALLS = 10
MORE = 0


def repeated(fn, *inputs):
    """Each call takes the last one's result, so that waiting for the last waits for all."""
    compiled = jax.jit(fn)

    def run(x, *weights):
        for _ in range(CALLS + MORE):
            x = compiled(x, *weights)
        return x

    return run, *inputs


def conv(x, w):
    return jax.lax.conv(x, w, (1, 1), "SAME")


def dense(x, w):
    return jnp.tanh(x @ w / 32)


UNCHANGED = {
    "conv": lambda: (jax.jit(conv), Input(1, 3, 64, 64), Input(16, 3, 3, 3)),
    "dense": lambda: (jax.jit(jnp.matmul), Input(32, 512), Input(512, 256)),
    "softmax": lambda: (jax.jit(jax.nn.softmax), Input(128, 512)),
    "tiny": lambda: (jnp.tanh, Input(16, 64)),
}
GROWN = {
    "dense": lambda: repeated(dense, Input(32, 256), Input(256, 256)),
    "sine": lambda: repeated(jnp.sin, Input(64, 256)),
}

pytestmark = pytest.mark.dlbench(frameworks="jax", phases="forward")
WORKLOADS = {f"unchanged_{name}": make for name, make in UNCHANGED.items()}
WORKLOADS |= {f"grown_{name}": make for name, make in GROWN.items()}


@pytest.mark.parametrize("workload", WORKLOADS)
def test_ours(dlbench, workload):
    dlbench(*WORKLOADS[workload]())
