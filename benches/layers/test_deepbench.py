"""deepbench's eight layers at its shapes, and a depthwise convolution.

The full size has a batch of 16 instead of 1.
"""

import pytest

from pytest_dlbench import Dim, Input, zoo

pytestmark = pytest.mark.dlbench(
    frameworks="all", precisions="all", by_default=["torch", "tensorflow", "jax-fp32", "jax-cuda"]
)

_NARROW = "TensorFlow's CPU convolutions sum gradients in half precision, and fail the check"
convolution = pytest.mark.dlbench(
    forward_only={"tensorflow-cpu-fp16": _NARROW, "tensorflow-cpu-bf16": _NARROW}
)


@pytest.fixture
def batch(dl_size):
    return Dim("batch", dl_size.pick(1, 16), max=dl_size.pick(4, 16))


@pytest.fixture
def image(batch):
    return Input(batch, 3, Dim("height", 224, min=2), Dim("width", 224))


@convolution
@pytest.mark.parametrize("stride", [1, 2], ids="stride{}".format)
def test_conv3x3(dlbench, image, stride):
    dlbench(zoo.Conv(3, 64, kernel=3, stride=stride, pad=1), image)


@convolution
@pytest.mark.parametrize("stride", [1, 2], ids="stride{}".format)
def test_conv5x5(dlbench, image, stride):
    dlbench(zoo.Conv(3, 64, kernel=5, stride=stride, pad=2), image)


@convolution
def test_depthwise_conv(dlbench, dl_size):
    batch, channels, side = dl_size.pick((1, 32, 56), (32, 128, 56))
    image = Input(
        Dim("batch", batch, max=max(batch, 4)), channels, Dim("height", side), Dim("width", side)
    )
    dlbench(zoo.Conv(channels, channels, depthwise=True, kernel=3, pad=1), image)


def test_maxpool(dlbench, image):
    dlbench(zoo.MaxPool(kernel=3, stride=2, pad=1), image)


def test_meanpool(dlbench, image):
    dlbench(zoo.MeanPool(kernel=3, stride=2, pad=1), image)


def test_batchnorm(dlbench, image):
    dlbench(zoo.BatchNorm(3), image)


def test_dense(dlbench, batch):
    dlbench(zoo.Dense(1024, 512), Input(batch, 1024))
