"""What is asked of a compressor that has no reference. The ranks are rows of an array."""

import numpy as np
import pytest

from pytest_dlbench.checks.faults import Fault
from pytest_dlbench.checks.ranks.compressor_invariants import CompressorInvariants

SHAPES = {"wide": (256, 64), "bias": (256,), "square": (32, 32), "last": (10, 256), "tail": (10,)}


def top(g, share=0.01):
    return g * (abs(g) >= np.quantile(abs(g), 1 - share))


def low_rank(g, rng):
    if g.ndim == 1:
        return g
    basis = np.linalg.qr(g @ rng.standard_normal((g.shape[1], 1)))[0]
    return basis @ (basis.T @ g)


def sketch(g, rng):
    cells, signs = rng.integers(g.size // 10, size=g.shape), rng.choice([-1, 1], g.shape)
    return np.bincount(cells.ravel(), (g * signs).ravel(), g.size)[cells] * signs


def verdict(compress, ranks, seed, feedback=False, averages=False, keeps_scale=True):
    rng = np.random.default_rng(seed)
    sizes = {name: int(np.prod(shape)) for name, shape in SHAPES.items()}
    invariants, lost = (
        CompressorInvariants(sizes, averages, keeps_scale),
        np.zeros((ranks, sum(sizes.values()))),
    )
    try:
        for _ in range(14):
            drawn = rng.standard_normal(lost.shape)
            given = np.split(drawn + lost, np.cumsum([*sizes.values()])[:-1], axis=1)
            kept = np.hstack(
                [
                    [compress(row.reshape(shape), rng).ravel() for row in rows]
                    for rows, shape in zip(given, SHAPES.values(), strict=True)
                ]
            )
            lost = (drawn + lost - kept) * feedback
            invariants.add(kept.mean(0), drawn)
        invariants.finish()
    except Fault as fault:
        return f"{fault.claim}: {fault.detail}"
    return "passed" if invariants.is_shown else "not shown"


PROJECTIONS = {
    "top": lambda g, _: top(g),
    "threshold": lambda g, _: g * (abs(g) > 3),
    "scaled signs": lambda g, _: np.sign(g) * abs(g).mean(),
    "random part": lambda g, rng: g * (rng.random(g.shape) < 0.05),
    "low rank": low_rank,
}
UNBIASED = {
    "random part, scaled": lambda g, rng: 100 * g * (rng.random(g.shape) < 0.01),
    "ternary": lambda g, rng: np.sign(g) * (m := abs(g).max()) * (rng.random(g.shape) * m < abs(g)),
    "sketch": sketch,
}


@pytest.mark.parametrize("averages", [False, True])
@pytest.mark.parametrize(("ranks", "seed"), [(2, 0), (4, 1)])
@pytest.mark.parametrize("name", PROJECTIONS | UNBIASED)
def test_a_right_one_passes(name, ranks, seed, averages):
    for feedback in {False, name in PROJECTIONS}:
        assert verdict((PROJECTIONS | UNBIASED)[name], ranks, seed, feedback, averages) == "passed"


@pytest.mark.parametrize("feedback", [False, True])
@pytest.mark.parametrize(
    ("compress", "message"),
    [
        (lambda g: -g if g.shape == (10, 256) else g, "of last is wrong"),
        (lambda g: -top(g), "is wrong"),
        (lambda g: np.roll(g, 1) if g.shape == (10, 256) else g, "of last is wrong"),
        (lambda g: g.T if g.shape == (32, 32) else g, "of square is wrong"),
        (lambda g: g * (g.ndim > 1), "of bias is wrong: nothing of it"),
        (lambda g: g.clip(0), "mostly positive"),
        (lambda g: (127 * g / abs(g).max()).round(), "times the size of the mean"),
    ],
)
def test_a_wrong_one_is_named(compress, message, feedback):
    assert message in verdict(lambda g, _: compress(g), 2, 0, feedback)


def test_another_size_can_be_meant_and_the_rest_is_still_checked():
    assert "0.001 times" in verdict(lambda g, _: g / 1000, 2, 0)
    assert verdict(lambda g, _: g / 1000, 2, 0, keeps_scale=False) == "passed"
    shifted = verdict(lambda g, _: np.roll(g, g.size == 2560) / 1000, 2, 0, keeps_scale=False)
    assert "of last is wrong" in shifted
