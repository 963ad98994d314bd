"""Planted causes in JAX, for `experiments.causes`."""

import jax
import jax.numpy as jnp
import pytest

from pytest_dlbench import Input

CHANGED = False
# For each test, the kinds that its first cause may have, and words that it must hold.
EXPECTED = {
    "extra_copy": (["copy"], "transpose"),
    "lost_fusion": (["lost fusion"], "fusion("),
    "recompilation": (["recompilation"], "jit(<lambda>)"),
    "upcast": (["dtype"], "fp64"),
    "added_operator": (["added", "replaced"], "sort"),
    "more_calls": (["more calls"], "dot"),
    "wait": (["wait"], "reading an array"),
    "python_loop": (["python"], "scale"),
    "slower_layer": (["added", "replaced"], "layer mix"),
}

X = Input(512, 512)


def in_mode(mode):
    return pytest.mark.dlbench(frameworks="jax", modes=mode, phases="forward", precisions="fp32")


@in_mode("eager")
def test_extra_copy(dlbench):
    def scale(x):
        if CHANGED:
            x = x.T.T
        return x * 2.0

    dlbench(scale, X)


@in_mode("eager")
def test_lost_fusion(dlbench):
    def polynomial(x):
        return ((x * 0.5 + 1.0) * x - 2.0) * x + 3.0

    dlbench(polynomial if CHANGED else jax.jit(polynomial), X)


@in_mode("eager")
def test_recompilation(dlbench):
    def squash(x):
        return jnp.tanh(x) * 2.0

    once = jax.jit(squash)

    def call(x):
        return jax.jit(lambda x: squash(x))(x) if CHANGED else once(x)

    dlbench(call, Input(64, 64))


@in_mode("jit")
def test_upcast(dlbench):
    def product(x, w):
        if CHANGED:
            with jax.enable_x64(True):
                return (x.astype(jnp.float64) @ w.astype(jnp.float64)).astype(x.dtype)
        return x @ w

    dlbench(product, Input(256, 256), Input(256, 256))


@in_mode("jit")
def test_added_operator(dlbench):
    def top(x):
        return jnp.sort(x, axis=-1)[:, -1] if CHANGED else x.max(axis=-1)

    dlbench(top, Input(64, 256))


@in_mode("jit")
def test_more_calls(dlbench):
    def iterate(x, w):
        return jax.lax.fori_loop(0, 8 if CHANGED else 4, lambda _, y: jnp.tanh(y @ w / 16), x)

    dlbench(iterate, Input(256, 256), Input(256, 256))


@in_mode("eager")
def test_wait(dlbench):
    def guarded(x):
        y = x * 2.0
        for row in range(4 if CHANGED else 0):
            if float(y[row, 0]) > 1e30:
                raise ValueError("too large")
        return y

    dlbench(guarded, Input(64, 64, grad=False))


@in_mode("eager")
def test_python_loop(dlbench):
    def scale(x):
        total = 0
        for step in range(4000 if CHANGED else 1):
            total += step % 3
        return x * 2.0

    dlbench(scale, Input(64, 64))


@in_mode("jit")
def test_slower_layer(dlbench):
    def model(x, w):
        for name in ("embed", "mix", "head"):
            with jax.named_scope(name):
                x = x @ w / 16
                for _ in range(6 if CHANGED and name == "mix" else 0):
                    x = x + 1e-3 * jnp.sin(x)
        return x

    dlbench(model, Input(256, 256), Input(256, 256))
