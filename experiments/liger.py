"""Checks Liger's Triton kernels as they ship, on the CPU under Triton's interpreter.

    pip install --no-deps liger-kernel
    python -m experiments.liger [--seeds N] [--only REGEX] [--precision fp32]

Each operator is Liger's own function, with no wrapper. `python -m experiments.liger_faults` shows
the faults that are found, without the check.
"""

import argparse
import math
import os
import re
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from experiments.catalogue.entry import Op, op
from pytest_dlbench import CheckFailed, Choice, Dim, Input, check
from pytest_dlbench.checks import search

EPSILON = 1e-6
ROWS, WIDTH, VOCABULARY = Dim("rows", 8), Dim("width", 96, min=2), Dim("vocabulary", 200, min=2)
BATCH, LENGTH = Dim("batch", 2), Dim("length", 6)
X, WEIGHT = Input(ROWS, WIDTH), Input(WIDTH)
LOGITS, LABELS = Input(ROWS, VOCABULARY), Input(ROWS, integers=VOCABULARY, ignore=-100)
LOG_P = Input(ROWS, VOCABULARY, low=-8, high=0)
P = Input(ROWS, VOCABULARY, low=0.001, high=1, grad=False)


def load_liger() -> Any:
    """Liger's functions, once the interpreter has what a GPU would give them.

    That is two functions of CUDA's library, float arguments as fp32, and a timer for tuning.
    """
    os.environ["TRITON_INTERPRET"] = "1"
    import triton.language as tl
    from triton.language.extra import libdevice
    from triton.runtime import Autotuner, interpreter

    def tanh(x: Any) -> Any:
        wide = x.to(tl.float64)
        return (1 - 2 / (tl.exp(2 * wide) + 1)).to(x.dtype)

    def seconds(call: Callable[[], None], quantiles: tuple[float, ...]) -> list[float]:
        start = time.perf_counter()
        call()
        return [time.perf_counter() - start] * len(quantiles)

    def as_argument(value: Any, convert: Any = interpreter._implicit_cvt) -> Any:
        if not isinstance(value, float):
            return convert(value)
        handle = interpreter.TensorHandle(np.array([value], np.float32), tl.float32)
        return tl.tensor(handle, tl.float32)

    interpreter._implicit_cvt = as_argument
    libdevice.rsqrt = lambda x: tl.math.rsqrt(x)
    libdevice.tanh = tanh
    Autotuner.do_bench = staticmethod(seconds)
    from liger_kernel.transformers import functional

    return functional


def rms_norm(x: Tensor, weight: Tensor | float, epsilon: float) -> Tensor:
    return x * (x.square().mean(-1, keepdim=True) + epsilon).rsqrt() * weight


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Liger reads the first half of each table, and takes the second to be the same."""
    first, second = x.chunk(2, -1)
    cos, sin = (table[:, None, :, : first.shape[-1]] for table in (cos, sin))
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def norms(liger: Any) -> Iterator[tuple[str, Op]]:
    scratch = {"inplace": ["upstream"]}
    yield "rms_norm", op(liger.liger_rms_norm, rms_norm, X, WEIGHT, EPSILON, **scratch)

    def add_rms_norm(x, residual, weight, epsilon):
        return rms_norm(x + residual, weight, epsilon), x + residual

    fused = liger.liger_fused_add_rms_norm
    yield "fused_add_rms_norm", op(fused, add_rms_norm, X, X, WEIGHT, EPSILON, **scratch)

    def modulated(x, weight, scale, shift, epsilon):
        return rms_norm(x, weight, epsilon) * (1 + scale) + shift

    arguments = X, WEIGHT, X, X, EPSILON
    yield "modulated_rms_norm", op(liger.liger_modulated_rms_norm, modulated, *arguments, **scratch)

    def layer_norm(x, weight, bias, epsilon):
        return F.layer_norm(x, weight.shape, weight, bias, epsilon)

    yield "layer_norm", op(liger.liger_layer_norm, layer_norm, X, WEIGHT, WEIGHT, EPSILON)

    def group_norm(x, weight, bias, channels, groups, epsilon):
        return F.group_norm(x, groups, weight, bias, epsilon)

    arguments = Input(BATCH, 6, WIDTH), Input(6), Input(6), 6, 3, EPSILON
    yield "group_norm", op(liger.liger_group_norm, group_norm, *arguments)

    def poly_norm(x, weight, bias):
        return sum(rms_norm(x ** (3 - i), weight[i], EPSILON) for i in range(3)) + bias

    yield "poly_norm", op(liger.liger_poly_norm, poly_norm, X, Input(3), Input(), **scratch)

    def dyt(x, alpha, gamma, beta):
        return gamma * torch.tanh(alpha * x) + beta

    # Its backward pass asks a GPU for its number of multiprocessors.
    yield "dyt", op(liger.liger_dyt, dyt, X, Input(1), WEIGHT, WEIGHT, gradients=False)


def activations(liger: Any) -> Iterator[tuple[str, Op]]:
    yield "swiglu", op(liger.liger_swiglu, lambda a, b: F.silu(a) * b, X, X, inplace=[0, 1])

    def geglu(a, b):
        return F.gelu(a, approximate="tanh") * b

    yield "geglu", op(liger.liger_geglu, geglu, X, X, inplace=[0, 1])
    yield "relu_squared", op(liger.liger_relu_squared, lambda x: x.relu().square(), X)
    yield "softmax", op(liger.liger_softmax, lambda x: x.softmax(-1), X)

    def sparsemax(x):
        ranks = torch.arange(1, x.shape[-1] + 1)
        thresholds = (x.sort(descending=True).values.cumsum(-1) - 1) / ranks
        return (x - thresholds.amax(-1, keepdim=True)).relu()

    yield "sparsemax", op(liger.liger_sparsemax, sparsemax, X)

    def multi_token(scores, weight):
        future = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
        mixed = F.conv2d(scores.masked_fill(future, -torch.inf).softmax(-1), weight)
        return mixed.masked_fill(future, 0)

    arguments = Input(BATCH, 2, LENGTH, LENGTH), Input(3, 2, 1, 1)
    yield "multi_token_attention", op(liger.liger_multi_token_attention, multi_token, *arguments)

    def rope(q, k, cos, sin):
        return rotate(q, cos, sin), rotate(k, cos, sin)

    q, k = Input(BATCH, 4, LENGTH, 16), Input(BATCH, 2, LENGTH, 16)
    table = Input(1, LENGTH, 16, low=-1, high=1, grad=False)
    yield "rope", op(liger.liger_rope, rope, q, k, table, table, inplace=[0, 1, "upstream"])


def losses(liger: Any) -> Iterator[tuple[str, Op]]:
    fn = liger.liger_cross_entropy
    yield "cross_entropy", op(fn, F.cross_entropy, LOGITS, LABELS, inplace=[0])

    def linear_cross_entropy(x, weight, labels, **options):
        return F.cross_entropy(x @ weight.T, labels, **options)

    fn, arguments = liger.liger_fused_linear_cross_entropy, (X, Input(VOCABULARY, WIDTH), LABELS)
    options = {"reduction": Choice("mean", "sum", "none"), "label_smoothing": Choice(0.0, 0.1)}
    yield "fused_linear_cross_entropy", op(fn, linear_cross_entropy, *arguments, kwargs=options)

    options = {"reduction": Choice("batchmean", "sum", "none")}
    yield "kl_div", op(liger.liger_kl_div, F.kl_div, LOG_P, P, kwargs=options)

    batchmean = {"reduction": "batchmean"}

    def tvd(p, q, reduction):
        return (p - q).abs().sum() / 2 / len(p)

    yield (
        "tvd",
        op(liger.liger_tvd, tvd, Input(ROWS, VOCABULARY, low=0, high=1), P, kwargs=batchmean),
    )

    def jsd(log_q, log_p):
        log_mean = torch.logaddexp(log_q, log_p) - math.log(2)
        return sum((log.exp() * (log - log_mean)).sum() for log in (log_q, log_p)) / 2 / len(log_q)

    teacher = Input(ROWS, VOCABULARY, low=-8, high=0, grad=False)
    yield "jsd", op(liger.liger_jsd, jsd, LOG_P, teacher)


def verdict(made: Op, precision: str, seed: int) -> tuple[bool, str]:
    setup = {"framework": "torch", "precision": precision, "seed": seed}
    try:
        record = check(made.fn, *made.args, reference=made.reference, **made.options, **setup)
    except CheckFailed as failed:
        return False, " ".join(str(failed).splitlines()[:2])
    remarks = [f"{record.examples} examples", *record.notes, *record.left_out]
    return True, "; ".join(remarks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--only", default="", help="a pattern for the operators' names")
    parser.add_argument("--precision", default="fp32")
    options = parser.parse_args()
    search.SHRINK_SECONDS = 1
    liger = load_liger()
    tried, rejected = [], set()
    for name, made in (*norms(liger), *activations(liger), *losses(liger)):
        if not re.search(options.only, name):
            continue
        tried.append(name)
        for seed in range(options.seeds):
            has_passed, message = verdict(made, options.precision, seed)
            print(
                f"{name}, seed {seed}: {'passed' if has_passed else 'FAILED'}: {message}",
                flush=True,
            )
            if not has_passed:
                rejected.add(name)
    print(f"{len(tried)} operators. Rejected: {sorted(rejected) or 'none'}")


if __name__ == "__main__":
    main()
