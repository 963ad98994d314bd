"""Puts operators that nobody here wrote through the check, and lists every one that it rejects.

    python -m experiments.foreign_ops [--seeds N] [--only REGEX]

Each runs in fp32 and bf16, twice: with no reference, and with a wrapper of itself as the reference.
"""

import argparse
import re
from collections.abc import Iterator
from typing import Any

from pytest_dlbench import CheckFailed, Dim, Input, check
from pytest_dlbench.checks import search
from pytest_dlbench.errors import CannotRun

ROWS, WIDTH = Dim("rows", 24), Dim("width", 40)
BATCH, CHANNELS = Dim("batch", 3), Dim("channels", 6)
HEIGHT, BREADTH = Dim("height", 12, min=4), Dim("breadth", 14, min=4)
X, VECTOR = Input(ROWS, WIDTH), Input(WIDTH)
TARGET = Input(ROWS, WIDTH, grad=False)
PROBABILITY = Input(ROWS, WIDTH, low=0.01, high=0.99)
SOFT_LABEL = Input(ROWS, WIDTH, low=0, high=1, grad=False)
LABEL = Input(ROWS, integers=WIDTH)
HEADS = Input(BATCH, 2, Dim("length", 20), Dim("depth", 16))

Ops = Iterator[tuple[str, Any, tuple[Any, ...]]]


def torch_ops() -> Ops:
    import torch
    import torch.nn.functional as F

    def named(names: str, *args: Any) -> Ops:
        return ((name, getattr(F, name), args) for name in names.split())

    yield from named(
        "relu relu6 elu selu celu leaky_relu gelu silu mish softplus softsign hardshrink "
        "tanhshrink hardtanh hardswish hardsigmoid logsigmoid sigmoid tanh softshrink "
        "normalize dropout",
        X,
    )
    yield from named("softmax log_softmax softmin", X, -1)
    yield from named(
        "mse_loss l1_loss smooth_l1_loss huber_loss cosine_similarity pairwise_distance", X, X
    )
    yield from named("binary_cross_entropy", PROBABILITY, SOFT_LABEL)
    yield from named("binary_cross_entropy_with_logits multilabel_soft_margin_loss", X, SOFT_LABEL)
    yield from named("cross_entropy nll_loss", X, Input(ROWS, integers=WIDTH, ignore=-100))
    yield from named("multi_margin_loss", X, LABEL)
    yield from named("triplet_margin_loss", X, X, X)
    yield from named("gaussian_nll_loss", X, TARGET, Input(ROWS, WIDTH, low=0.1, high=4))
    yield from named("poisson_nll_loss", Input(ROWS, WIDTH, low=-3, high=3), SOFT_LABEL)
    yield from named("soft_margin_loss", Input(ROWS, WIDTH, low=-8, high=8), SOFT_LABEL)
    yield from named("threshold", X, 0.1, -1.0)
    yield from named("glu", Input(ROWS, Dim("width", 40, multiple_of=2)))
    yield from named("prelu", X, VECTOR)
    yield from named("linear", X, Input(Dim("out", 16), WIDTH), Input(Dim("out", 16)))
    yield from named("bilinear", X, X, Input(4, WIDTH, WIDTH))
    yield from named("embedding", Input(ROWS, integers=WIDTH), Input(WIDTH, 8))
    yield from named("embedding_bag", Input(ROWS, 3, integers=WIDTH), Input(WIDTH, 8))
    yield from named("scaled_dot_product_attention", HEADS, HEADS, HEADS)
    yield from named("pdist", Input(Dim("rows", 24, min=2), WIDTH))
    yield "kl_div", lambda x, t: F.kl_div(x, t, reduction="batchmean"), (X, SOFT_LABEL)
    yield "layer_norm", lambda x, w, b: F.layer_norm(x, w.shape, w, b), (X, VECTOR, VECTOR)
    yield "rms_norm", lambda x, w: F.rms_norm(x, w.shape, w, 1e-6), (X, VECTOR)

    line, image = Input(BATCH, CHANNELS, BREADTH), Input(BATCH, CHANNELS, HEIGHT, BREADTH)
    volume = Input(BATCH, CHANNELS, 4, HEIGHT, BREADTH)
    for rank, x in enumerate((line, image, volume), start=1):
        pools = ["max_pool", "avg_pool", "adaptive_avg_pool", "adaptive_max_pool"]
        yield from named(" ".join(f"{pool}{rank}d" for pool in pools), x, 2)
        yield from named(f"conv{rank}d", x, Input(4, CHANNELS, *[3] * rank), Input(4))
        yield from named(f"conv_transpose{rank}d", x, Input(CHANNELS, 4, *[3] * rank))
    yield from named("instance_norm dropout2d", image)
    yield from named("group_norm", image, 1)
    yield from named("local_response_norm unfold", image, 3)
    yield from named("lp_pool2d", image, 2, 2)
    yield from named(
        "pixel_shuffle", Input(BATCH, Dim("channels", 8, multiple_of=4), HEIGHT, BREADTH), 2
    )
    yield "batch_norm", lambda x: F.batch_norm(x, None, None, training=True), (image,)
    for mode in ("reflect", "replicate", "circular"):
        yield f"pad {mode}", lambda x, mode=mode: F.pad(x, (1, 2, 2, 1), mode), (image,)
    for mode in ("nearest", "bilinear", "bicubic"):
        yield (
            f"interpolate {mode}",
            lambda x, mode=mode: F.interpolate(x, None, 2.0, mode),
            (image,),
        )
    grid = Input(BATCH, 5, 5, 2, low=-1, high=1)
    yield "grid_sample", lambda x, at: F.grid_sample(x, at, align_corners=False), (image, grid)
    for name in ["cumsum", "logsumexp", "logcumsumexp", "amax", "sort", "median", "cummax"]:
        yield name, getattr(torch, name), (X, -1)
    yield "topk", torch.topk, (Input(ROWS, Dim("width", 40, min=3)), 3)
    yield "std", torch.std, (Input(ROWS, Dim("width", 40, min=2)), -1)
    yield "rfft", torch.fft.rfft, (X,)


def tensorflow_ops() -> Ops:
    import tensorflow as tf

    def named(names: str, *args: Any) -> Ops:
        return ((name, getattr(tf.nn, name), args) for name in names.split())

    yield from named(
        "relu relu6 elu selu leaky_relu gelu silu softplus softsign sigmoid tanh softmax "
        "log_softmax l2_loss",
        X,
    )
    yield from named("l2_normalize", X, -1)
    yield from named("moments", X, [1])
    yield from named("dropout", X, 0.2)
    yield from named("bias_add", X, VECTOR)
    yield from named("top_k", Input(ROWS, Dim("width", 40, min=3)), 3)
    yield from named("embedding_lookup", Input(WIDTH, 8), LABEL)
    yield from named("sigmoid_cross_entropy_with_logits", SOFT_LABEL, X)
    yield from named("weighted_cross_entropy_with_logits", SOFT_LABEL, X, 2.0)
    yield from named("sparse_softmax_cross_entropy_with_logits", LABEL, X)
    yield from named("log_poisson_loss", SOFT_LABEL, Input(ROWS, WIDTH, low=-3, high=3))
    image = Input(BATCH, HEIGHT, BREADTH, CHANNELS)
    yield from named("max_pool2d avg_pool2d", image, 3, 2, "SAME")
    yield from named("conv2d", image, Input(3, 3, CHANNELS, 4), 1, "SAME")
    yield from named("conv1d", Input(BATCH, BREADTH, CHANNELS), Input(3, CHANNELS, 4), 1, "SAME")
    yield from named("depthwise_conv2d", image, Input(3, 3, CHANNELS, 1), [1] * 4, "SAME")
    yield from named("local_response_normalization", image)
    variance = Input(WIDTH, low=0.1, high=4)
    yield from named("batch_normalization", X, VECTOR, variance, VECTOR, VECTOR, 1e-3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--only", default="", help="a pattern for 'framework name'")
    options = parser.parse_args()
    search.SHRINK_SECONDS = 1
    tried, rejected, checks = set(), set(), 0
    for framework, ops in (("torch", torch_ops), ("tensorflow", tensorflow_ops)):
        for name, fn, args in ops():
            label = f"{framework} {name}"
            for precision in ("fp32", "bf16") if re.search(options.only, label) else ():
                for seed in range(options.first_seed, options.first_seed + options.seeds):
                    for reference in (None, lambda *a, fn=fn: fn(*a)):
                        setup = {"framework": framework, "precision": precision, "seed": seed}
                        try:
                            check(fn, *args, reference=reference, **setup)
                        except CannotRun:
                            continue
                        except CheckFailed as failed:
                            rejected.add(label)
                            against = "itself as reference" if reference else "no reference"
                            message = " ".join(str(failed).splitlines()[:2])
                            print(f"{label}, {against}, seed {seed}: {message}", flush=True)
                        tried.add(label)
                        checks += 1
    print(f"{len(tried)} operators, {checks} checks. Rejected: {sorted(rejected) or 'none'}")


if __name__ == "__main__":
    main()
