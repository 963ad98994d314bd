"""Modules of Flax NNX and Equinox, given directly or closed over."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest

from pytest_dlbench import CheckFailed, Input, check

jax = pytest.importorskip("jax")
jnp = jax.numpy

X = Input(4, 8)


@jax.custom_vjp
def wrong_gradient(x):
    return x


wrong_gradient.defvjp(lambda x: (x, None), lambda _, gradient: (1.05 * gradient,))


class Module:
    """What an Equinox module is to dlbench: a pytree of its attributes."""

    def __init_subclass__(cls):
        def flatten(module):
            keyed = [(jax.tree_util.GetAttrKey(k), v) for k, v in vars(module).items()]
            return keyed, tuple(vars(module))

        def unflatten(names, values):
            module = object.__new__(cls)
            vars(module).update(zip(names, values, strict=True))
            return module

        jax.tree_util.register_pytree_with_keys(cls, flatten, unflatten)


class Dense(Module):
    def __init__(self, seed, between):
        self.weight = jax.random.normal(jax.random.key(seed), (8, 8)) / 3
        self.between = between

    def __call__(self, x):
        return jnp.tanh(self.between(self.weight @ x))


class Stack(Module):
    def __init__(self, depth, wrong=None):
        self.layers = [Dense(i, wrong_gradient if i == wrong else jnp.array) for i in range(depth)]

    def __call__(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


@pytest.fixture
def stand_in(monkeypatch):
    """For the little of Equinox that such modules need."""
    nn = SimpleNamespace(State=(), StateIndex=(), inference_mode=lambda module, value: module)
    equinox = SimpleNamespace(Module=Module, nn=nn, filter_jit=lambda fn: fn)
    monkeypatch.setitem(sys.modules, "equinox", equinox)


def test_a_jitted_closure_has_its_weights_cast_and_differentiated(stand_in):
    model = Stack(1)
    weight = model.layers[0].weight
    record = check(jax.jit(lambda x: jax.vmap(model)(x)), X, precision="bf16", seed=1)
    assert record.gradients == ["input 0", "parameter model.layers.0.weight"]
    assert model.layers[0].weight is weight


def test_an_array_that_goes_straight_through_stop_gradient_is_a_constant(stand_in):
    class Frozen(Dense):
        def __call__(self, x):
            return self.between(x) @ jax.lax.stop_gradient(self.weight)

    check(Frozen(0, jnp.sin), X, seed=1)
    with pytest.raises(CheckFailed):
        check(Frozen(0, jax.lax.stop_gradient), X, seed=1)


def test_a_faulty_layer_is_named_inside_vmap(stand_in):
    call = vars(Dense)["__call__"]
    assert "each layer" in check(jax.vmap(Stack(7)), X, seed=1).against
    with pytest.raises(CheckFailed, match=r"backward pass of layer layers\.4 \(Dense\)"):
        check(jax.vmap(Stack(7, wrong=4)), X, seed=1)
    assert vars(Dense)["__call__"] is call


def test_a_module_is_trained_under_jit_with_its_flags_static(stand_in, project):
    source = """
        import jax
        from tests.frameworks.test_jax_libraries import Stack

        @pytest.mark.dlbench(frameworks="jax", phases="train")
        def test_it(dlbench):
            model, traces = Stack(1), []

            def call(x, how):
                traces.append(how)
                return jax.vmap(model)(x) if how == "mapped" else x

            result = dlbench(call, Input(4, 8), "mapped", percentiles=True, model=True)
            assert result.parameters == 64
            assert len(traces) < 100
    """
    project.run(source).assert_outcomes(passed=1)


def test_flax_statistics_and_dropout_work_and_the_module_is_left_as_found():
    nnx = pytest.importorskip("flax.nnx")

    def build():
        rngs = nnx.Rngs(0)
        layers = nnx.Linear(8, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs)
        return nnx.Sequential(*layers, nnx.Dropout(0.5, rngs=rngs))

    model = build()
    before = jax.tree.leaves(model)
    record = check(model, X, reference=build(), precision="bf16", seed=1)
    assert "parameter layers.1.scale" in record.gradients
    assert all(now is then for now, then in zip(jax.tree.leaves(model), before, strict=True))
    assert not model.layers[2].deterministic
    model.layers[1].momentum = 0.5
    with pytest.raises(CheckFailed, match=r"buffer layers\.1\.(mean|var) afterwards"):
        check(model, X, reference=build(), seed=1)


@pytest.mark.parametrize("dtype", [None, jnp.float32])
def test_flax_layers_that_note_a_dtype_follow_the_precision(dtype):
    nnx = pytest.importorskip("flax.nnx")
    options = {"dtype": dtype, "rngs": nnx.Rngs(0)}
    model = nnx.Sequential(nnx.Embed(9, 8, **options), nnx.Linear(8, 8, **options))
    # An output in fp32 would be refused.
    check(model, Input(4, integers=9), precision="bf16", model=True, seed=1)
    assert model.layers[0].dtype == jnp.float32


def test_a_faulty_flax_layer_is_named_inside_remat():
    nnx = pytest.importorskip("flax.nnx")

    class Block(nnx.Module):
        def __init__(self, is_wrong):
            self.dense, self.is_wrong = nnx.Linear(8, 8, rngs=nnx.Rngs(0)), is_wrong

        def __call__(self, x):
            return self.dense(wrong_gradient(x) if self.is_wrong else x)

    class Net(nnx.Module):
        def __init__(self):
            self.blocks = nnx.List([Block(index == 3) for index in range(7)])

        def __call__(self, x):
            for block in self.blocks:
                x = nnx.remat(lambda block, x: block(x))(block, x)
            return x

    with pytest.raises(CheckFailed, match=r"layer blocks\.3 \(Block\)"):
        check(Net(), X, seed=1)


def test_an_equinox_module_for_one_sample_is_mapped_and_gets_keys():
    eqx = pytest.importorskip("equinox")
    key = jax.random.key(0)
    model = eqx.nn.Sequential([eqx.nn.Linear(8, 3, key=key), eqx.nn.Dropout(0.5)])
    weight = np.array(model[0].weight)
    assert "parameter layers.0.weight" in check(model, X, seed=1).gradients
    assert np.array_equal(model[0].weight, weight)
    faulty = eqx.nn.Sequential([*model, eqx.nn.Lambda(wrong_gradient)])
    with pytest.raises(CheckFailed):
        check(faulty, X, seed=1)


def test_an_equinox_module_with_batch_statistics_is_trained(project):
    pytest.importorskip("equinox")
    source = """
        import equinox as eqx
        import jax

        def build():
            dense = eqx.nn.Linear(8, 8, key=jax.random.key(0))
            return eqx.nn.Sequential([dense, eqx.nn.BatchNorm(8, "samples", mode="batch")])

        @pytest.mark.dlbench(frameworks="jax", phases="train")
        def test_it(dlbench):
            model, state = eqx.nn.make_with_state(build)()
            assert dlbench(model, Input(4, 8), state).parameters == 8 * 8 + 3 * 8
    """
    project.run(source).assert_outcomes(passed=1)
