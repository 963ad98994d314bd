"""A `tf.custom_gradient`, checked against NumPy."""

import numpy as np
import pytest

from pytest_dlbench import Dim, Input

tf = pytest.importorskip("tensorflow")


@tf.custom_gradient
def log_one_plus_exp(x):
    def backward(upstream):
        return upstream * tf.sigmoid(x)

    return tf.nn.relu(x) + tf.math.log1p(tf.exp(-tf.abs(x))), backward


@pytest.mark.dlbench(frameworks=["tensorflow"])
def test_log_one_plus_exp(dlbench):
    x = Input(Dim("rows", 256), Dim("width", 512))
    dlbench(log_one_plus_exp, x, reference=lambda x: np.logaddexp(0, x))
