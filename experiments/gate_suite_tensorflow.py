"""The TensorFlow workloads of `experiments.gate`. `gate_suite.py` explains `CALLS` and `MORE`."""

import pytest
import tensorflow as tf

from pytest_dlbench import Input

CALLS = 10
MORE = 0


def repeated(fn, *inputs):
    def run(*tensors):
        for _ in range(CALLS + MORE):
            y = fn(*tensors)
        return y

    return run, *inputs


def conv(x, w):
    return tf.nn.conv2d(x, w, 1, "SAME")


UNCHANGED = {
    "conv": lambda: (conv, Input(1, 64, 64, 3), Input(3, 3, 3, 16)),
    "dense": lambda: (tf.matmul, Input(32, 512), Input(512, 256)),
    "softmax": lambda: (tf.function(tf.nn.softmax), Input(128, 512)),
    "tiny": lambda: (tf.tanh, Input(16, 64)),
}
GROWN = {
    "dense": lambda: repeated(tf.matmul, Input(32, 256), Input(256, 256)),
    "gelu": lambda: repeated(tf.nn.gelu, Input(64, 256)),
}

pytestmark = pytest.mark.dlbench(frameworks="tensorflow", phases="forward")
WORKLOADS = {f"unchanged_{name}": make for name, make in UNCHANGED.items()}
WORKLOADS |= {f"grown_{name}": make for name, make in GROWN.items()}


@pytest.mark.parametrize("workload", WORKLOADS)
def test_ours(dlbench, workload):
    dlbench(*WORKLOADS[workload]())
