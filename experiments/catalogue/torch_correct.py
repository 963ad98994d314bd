"""Correct torch operators that a careless check would reject."""

import time

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from experiments.catalogue.entry import Catalogue, Op, op
from experiments.catalogue.parts import (
    MATRIX,
    ROWS,
    VECTOR,
    WIDTH,
    attention,
    custom,
    rms_norm,
    rms_norm_gradients,
    row_max,
    softmax,
    softmax_gradient,
    wide,
)
from pytest_dlbench import Dim, Input

correct = Catalogue("torch")
BOTH = ("fp32", "bf16")
IMAGE = Input(Dim("batch", 4, min=2), 3, Dim("height", 16, min=3), Dim("width", 16, min=3))


@correct("subgradients", *BOTH)
def relu_with_slope_one_at_zero() -> Op:
    return op(custom(torch.relu, lambda g, x: g * (x >= 0)), torch.relu, MATRIX)


@correct("subgradients")
def clamp_with_half_slopes() -> Op:
    backward = lambda g, x: g * ((x.abs() < 1) + 0.5 * (x.abs() == 1))  # noqa: E731
    return op(custom(F.hardtanh, backward), F.hardtanh, MATRIX)


@correct("subgradients", *BOTH)
def first_maximum_takes_it_all() -> Op:
    return op(lambda x: x.max(-1).values, row_max, MATRIX)


@correct("subgradients", *BOTH)
def pool_that_prefers_the_last_maximum() -> Op:
    def pool(x):
        return F.max_pool2d(x, 3, 1, 1)

    return op(lambda x: pool(x.flip(2, 3)).flip(2, 3), pool, IMAGE)


@correct("subgradients", *BOTH)
def sort_that_reverses_ties() -> Op:
    return op(
        lambda x: x.flip(-1).sort(stable=True).values, lambda x: x.sort(stable=True).values, MATRIX
    )


@correct("subgradients")
def median_that_picks_another_tie() -> Op:
    return op(lambda x: x.flip(-1).median(-1).values, lambda x: x.median(-1).values, MATRIX)


@correct("subgradients", *BOTH)
def argmax_that_picks_the_last() -> Op:
    def last(x):
        return x.amax(-1), x.shape[-1] - 1 - x.flip(-1).argmax(-1)

    return op(last, lambda x: tuple(x.max(-1)), MATRIX)


@correct("rounding", *BOTH)
def relus_that_flip() -> Op:
    def fused(x, a, b, c):
        return (torch.addmm(wide(b), wide(x), wide(a)).relu() @ wide(c)).relu().to(x.dtype)

    inner = Dim("inner", 48)
    weights = Input(WIDTH, inner), Input(inner), Input(inner, inner)
    return op(lambda x, a, b, c: ((x @ a + b).relu() @ c).relu(), fused, MATRIX, *weights)


@correct("rounding")
def sum_in_another_order() -> Op:
    def running(x):
        return torch.from_numpy(np.cumsum(x.detach().numpy(), axis=0)[-1])

    return op(
        custom(running, lambda g, x: g.expand_as(x)),
        lambda x: x.sum(0),
        Input(Dim("rows", 50_000), 4),
    )


@correct("rounding", *BOTH)
def atomics() -> Op:
    def scatter(x, index):
        order = torch.from_numpy(np.random.default_rng().permutation(len(x)))
        return x.new_zeros(8, x.shape[1]).index_add(0, index[order], x[order])

    def reference(x, index):
        return F.one_hot(index, 8).T.to(x.dtype) @ x

    return op(scatter, reference, MATRIX, Input(ROWS, integers=8))


@correct("rounding", "fp32", "fp16", "bf16")
def fused_attention() -> Op:
    each = Input(2, Dim("heads", 2), Dim("length", 64), Dim("depth", 32))
    return op(F.scaled_dot_product_attention, attention, each, each, each)


@correct("rounding", *BOTH)
def layer_norm_written_out() -> Op:
    def layer_norm(x, w):
        centred = wide(x) - wide(x).mean(-1, keepdim=True)
        return (centred * (centred.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * w).to(x.dtype)

    return op(layer_norm, lambda x, w: F.layer_norm(x, w.shape, w), MATRIX, VECTOR)


@correct("rounding", *BOTH)
def tanh_from_its_output() -> Op:
    return op(custom(torch.tanh, lambda g, x: g * (1 - x.tanh().square())), torch.tanh, MATRIX)


@correct("rounding", *BOTH)
def wide_softmax() -> Op:
    return op(custom(softmax, softmax_gradient), softmax, Input(2, Dim("width", 50_000)))


@correct("rounding", *BOTH)
def epsilon_that_depends_on_the_dtype() -> Op:
    return op(nn.RMSNorm(32), nn.RMSNorm(32), Input(ROWS, 32))


@correct("rounding", *BOTH)
def exponential_less_one() -> Op:
    return op(lambda x: x.where(x > 0, x.clamp(max=0).exp() - 1), F.elu, MATRIX)


@correct("randomness", *BOTH)
def dropout_module() -> Op:
    return op(nn.Dropout(0.3), nn.Dropout(0.3), MATRIX)


@correct("randomness", *BOTH)
def dropout_with_its_own_mask() -> Op:
    return op(
        lambda x: x * (torch.rand_like(x) >= 0.25) / 0.75, lambda x: F.dropout(x, 0.25), MATRIX
    )


@correct("statistics", *BOTH)
def batch_norm_after_a_bias() -> Op:
    def block():
        return nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU())

    return op(block(), block(), IMAGE)


@correct("statistics")
def batch_norm_of_two_samples() -> Op:
    """Each is nearly 1 or -1 whatever it was, so the gradient is what is left when terms cancel."""

    def block():
        return nn.Sequential(
            nn.Linear(1024, 100), nn.BatchNorm1d(100), nn.ReLU(), nn.Linear(100, 9)
        )

    return op(block(), block(), Input(Dim("batch", 2, min=2), 1024))


@correct("statistics")
def statistics_as_arguments() -> Op:
    def norm(x, mean, variance):
        return F.batch_norm(x, mean, variance, training=True)

    return op(lambda *args: norm(*args), norm, IMAGE, torch.zeros(3), torch.ones(3))


@correct("no float64", *BOTH)
def refuses_float64() -> Op:
    def forward(x, w):
        if x.dtype == torch.float64:
            raise TypeError("float64 is not supported")
        return rms_norm(x, w)

    return op(custom(forward, rms_norm_gradients), rms_norm, MATRIX, VECTOR)


@correct("no float64", "bf16")
def takes_bf16_only() -> Op:
    def silu(x):
        assert x.dtype == torch.bfloat16
        return F.silu(x)

    return op(silu, F.silu, MATRIX)


@correct("no float64", *BOTH)
def float32_inside() -> Op:
    def norm(x, w):
        return x * (x.float().square().mean(-1, keepdim=True) + 1e-6).rsqrt().to(x.dtype) * w

    return op(norm, rms_norm, MATRIX, VECTOR)


@correct("in place", *BOTH)
def declared_in_place() -> Op:
    return op(lambda x: x.mul_(2).tanh_(), lambda x: (2 * x).tanh(), MATRIX, inplace=[0])


@correct("in place")
def reuses_the_upstream_buffer() -> Op:
    return op(
        custom(torch.sin, lambda g, x: g.mul_(x.cos())), torch.sin, MATRIX, inplace=["upstream"]
    )


@correct("compiling")
def slow_first_calls() -> Op:
    seen = set()

    def kernel(x):
        time.sleep(0.01 * (x.shape not in seen))
        seen.add(x.shape)
        return x.sin()

    return op(kernel, torch.sin, MATRIX)


@correct("compiling")
def compiled() -> Op:
    torch.compiler.reset()
    return op(torch.compile(lambda x: x * x.sigmoid(), backend="aot_eager"), F.silu, MATRIX)


@correct("layouts")
def refuses_strides() -> Op:
    def strict(*tensors):
        assert all(tensor.is_contiguous() for tensor in tensors)
        return tensors[0]

    return op(
        custom(lambda x: strict(x).sin(), lambda g, x: strict(g, x) * x.cos()), torch.sin, MATRIX
    )


@correct("no gradient")
def gradient_that_is_zero() -> Op:
    return op(lambda x: x.floor(), torch.floor, MATRIX)


@correct("no gradient")
def integer_output() -> Op:
    return op(lambda x: (x > 0).sum(-1), lambda x: x.gt(0).count_nonzero(-1), MATRIX)


@correct("structure", *BOTH)
def nested_arguments_and_outputs() -> Op:
    def gated(pair, *, extras):
        return {"product": pair[0] * pair[1].sigmoid(), "kept": [pair[0] * extras["mask"]]}

    extras = {"extras": {"mask": Input(ROWS, WIDTH, mask=True)}}
    return op(lambda *a, **k: gated(*a, **k), gated, [MATRIX, MATRIX], kwargs=extras)


@correct("structure", *BOTH)
def ignored_labels() -> Op:
    def loss(x, labels):
        picked = wide(x).log_softmax(-1).gather(1, labels.clamp(min=0)[:, None])[:, 0]
        return -(picked * (labels >= 0)).sum() / (labels >= 0).sum()

    return op(loss, F.cross_entropy, MATRIX, Input(ROWS, integers=WIDTH, ignore=-100))


@correct("structure", *BOTH)
def positive_domain() -> Op:
    return op(
        lambda x: x.log() / 2, lambda x: np.log(np.sqrt(x)), Input(ROWS, WIDTH, low=0.01, high=50)
    )


@correct("structure", *BOTH)
def second_order() -> Op:
    return op(custom(torch.sin, lambda g, x: g * x.cos()), torch.sin, MATRIX, order=2)
