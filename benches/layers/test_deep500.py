"""Deep500's operators."""

import pytest

from pytest_dlbench import Dim, Input, zoo

pytestmark = pytest.mark.dlbench(
    frameworks="all", precisions="all", by_default=["torch", "tensorflow", "jax-fp32", "jax-cuda"]
)


@pytest.fixture
def matrix(dl_size):
    return Input(Dim("rows", dl_size.pick(128, 4096)), Dim("columns", dl_size.pick(1000, 4096)))


def test_add(dlbench, matrix):
    dlbench(zoo.Add(), matrix, matrix)


def test_relu(dlbench, matrix):
    dlbench(zoo.Relu(), matrix)


def test_softmax(dlbench, matrix):
    dlbench(zoo.Softmax(), matrix)


def test_cross_entropy(dlbench, matrix):
    rows, classes = matrix.dims
    dlbench(zoo.CrossEntropy(), matrix, Input(rows, integers=classes))


def test_mean_squared_error(dlbench, matrix):
    dlbench(zoo.MeanSquaredError(), matrix, Input(*matrix.dims, grad=False))


def test_global_meanpool(dlbench, dl_size):
    batch, channels = Dim("batch", dl_size.pick(4, 64)), Dim("channels", dl_size.pick(512, 2048))
    dlbench(zoo.GlobalMeanPool(), Input(batch, channels, Dim("height", 7), Dim("width", 7)))


def test_matmul(dlbench, dl_size):
    batch = Dim("batch", dl_size.pick(4, 16))
    m, n, k = (Dim(name, dl_size.pick(96, 512)) for name in "mnk")
    dlbench(zoo.MatMul(), Input(batch, m, k), Input(batch, k, n))


@pytest.mark.parametrize(
    ("quick", "full"),
    [
        pytest.param((192, 192, 192), (4096, 4096, 4096), id="square"),
        pytest.param((1024, 64, 64), (32768, 512, 512), id="tall"),
        pytest.param((8, 256, 512), (8, 4096, 4096), id="skinny"),
    ],
)
def test_gemm(dlbench, dl_size, quick, full):
    m, n, k = map(Dim, "mnk", dl_size.pick(quick, full))
    dlbench(zoo.Gemm(alpha=0.5, beta=2.0), Input(m, k), Input(k, n), Input(m, n))
