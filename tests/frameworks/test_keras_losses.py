"""A Keras model's regularizers, added losses and constraints are part of its training step."""

from contextlib import ExitStack

import numpy as np
import pytest

from pytest_dlbench import CheckFailed, Input, Recipe, frameworks, optimizers
from pytest_dlbench.benchmark.calls.call import Call
from pytest_dlbench.benchmark.process_state import process_state
from pytest_dlbench.benchmark.settings import BenchmarkSettings
from pytest_dlbench.benchmark.subjects.call import CallSubject
from pytest_dlbench.settings import Cell

tf = pytest.importorskip("tensorflow")
keras = pytest.importorskip("keras")

RATE = 0.1


class Penalised(keras.layers.Layer):
    def call(self, x):
        self.add_loss(0.3 * keras.ops.mean(x * x))
        return x


def model(**options):
    return keras.Sequential([keras.Input((4,)), keras.layers.Dense(3, **options), Penalised()])


def one_step(network, precision="fp32", mode=None, optimizer=None):
    """The batch, its labels, and the loss and the kernel after a checked step on it."""
    cell = Cell("tensorflow", "cpu", precision, "train", mode)
    adapter = frameworks.load("tensorflow")
    settings = BenchmarkSettings(adapter, cell, ["train"], 0, timed=False, shared_checks=None)
    recipe = Recipe(optimizer or optimizers.Sgd(RATE))
    subject = CallSubject(Call(network, [Input(8, 4, grad=False)], recipe=recipe))
    with process_state(settings), ExitStack() as cleanup:
        step = subject.checked(settings, cleanup).step
        step.trainer.reset()
        step.rewind()
        loss = float(step.run())
        return step.tensors["input 0"], step.labels["output"], loss, network.get_weights()[0]


@pytest.mark.parametrize("mode", [None, "function"])
def test_a_step_is_the_one_that_keras_takes(mode):
    network = model(
        kernel_regularizer=keras.regularizers.L2(0.5),
        activity_regularizer=keras.regularizers.L1(0.01),
        kernel_constraint=keras.constraints.MaxNorm(0.5),
    )
    x, labels, loss, kernel = one_step(network, mode=mode)
    network.compile(keras.optimizers.SGD(RATE), keras.losses.SparseCategoricalCrossentropy(True))
    assert loss == pytest.approx(float(network.train_on_batch(x, labels)), rel=1e-5)
    np.testing.assert_allclose(kernel, network.get_weights()[0], atol=1e-6)


@pytest.mark.parametrize(
    ("precision", "optimizer"), [("bf16", None), ("autocast", optimizers.Adam(0.01))]
)
def test_in_half_precision_and_with_adam(precision, optimizer):
    network = model(kernel_regularizer=keras.regularizers.L2(100.0))
    penalty = 100 * np.sum(network.get_weights()[0] ** 2)
    _, _, loss, _ = one_step(network, precision, optimizer=optimizer)
    assert loss == pytest.approx(penalty, rel=0.03)


class Committed(keras.layers.Layer):
    def call(self, x):
        self.add_loss(tf.reduce_mean(x * tf.stop_gradient(x)))
        return x


def test_an_added_loss_may_stop_its_gradient():
    network = model(kernel_regularizer=keras.regularizers.L2(0.5))
    network.add(Committed())
    x, labels, loss, kernel = one_step(network)
    network.compile(keras.optimizers.SGD(RATE), keras.losses.SparseCategoricalCrossentropy(True))
    assert loss == pytest.approx(float(network.train_on_batch(x, labels)), rel=1e-5)
    np.testing.assert_allclose(kernel, network.get_weights()[0], atol=1e-6)


def test_an_added_loss_s_wrong_gradient_fails():
    @tf.custom_gradient
    def squares(x):
        return tf.reduce_sum(x * x), lambda g: g * x

    network = model(activity_regularizer=lambda x: squares(x))
    with pytest.raises(CheckFailed, match="gradient of the loss that its layers add is wrong"):
        one_step(network)


@pytest.mark.parametrize("stops_a_gradient", [False, True])
def test_a_regularizer_s_wrong_gradient_fails(stops_a_gradient):
    @tf.custom_gradient
    def squares(w):
        return tf.reduce_sum(w * w), lambda g: g * w

    network = model(kernel_regularizer=lambda w: squares(tf.convert_to_tensor(w)))
    if stops_a_gradient:
        network.add(Committed())
    with pytest.raises(CheckFailed, match="gradient of the loss that its layers add is wrong"):
        one_step(network)
