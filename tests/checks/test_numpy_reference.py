"""A NumPy reference for fp16 code runs in float32, and still shows where fp16 overflows."""

import numpy as np
import pytest
import torch

from pytest_dlbench import CheckFailed, Dim, Input, check
from pytest_dlbench.checks.rounded_to_fp16 import following

MATRIX = Input(Dim("rows", 16), Dim("width", 64))


def unit_length(x):
    """Its squares overflow fp16 at large values, and it then gives zeros."""
    return x / ((x * x).sum(-1, keepdims=True) + 0.01) ** 0.5


def squares_cancel(x):
    """It gives NaN at large values."""
    return x * x / (1 + x * x)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("convert", [np.copy, np.asarray])
@pytest.mark.parametrize("formula", [unit_length, squares_cancel])
def test_code_may_overflow_where_its_formula_does(formula, convert, seed):
    seen = set()

    def reference(x):
        if not isinstance(x, np.ndarray):
            raise TypeError("NumPy only")
        seen.add(x.dtype.name)
        return formula(convert(x))

    check(formula, MATRIX, reference=reference, precision="fp16", seed=seed)
    assert seen == {"float64", "float32"}


def stable_softmax(x):
    exponentials = np.exp(x - np.max(x, axis=-1, keepdims=True))
    return exponentials / exponentials.sum(-1, keepdims=True)


@pytest.mark.parametrize(
    ("kernel", "reference"),
    [
        (lambda x: x.exp() / x.exp().sum(-1, keepdim=True), stable_softmax),
        (squares_cancel, lambda x: squares_cancel(x.astype(np.float32))),
    ],
)
def test_an_overflow_that_the_reference_avoids_is_a_fault(kernel, reference):
    with pytest.raises(CheckFailed, match="times larger"):
        check(kernel, MATRIX, reference=reference, precision="fp16", gradients=False, seed=0)


@pytest.mark.filterwarnings("ignore:__array_wrap__")
def test_numpys_float16_sums_excuse_no_narrow_accumulator():
    def running_total(x):
        total = torch.zeros_like(x[0])
        for row in x:
            total = total + row
        return total

    rows = Input(4096, 8, low=0.5, high=1.5)
    with pytest.raises(CheckFailed, match="is wrong"):
        check(
            running_total,
            rows,
            reference=lambda x: np.add.reduce(x),
            precision="fp16",
            gradients=False,
            seed=0,
        )


def test_every_kind_of_operation_rounds():
    x = following(np.full((2, 2), 300, np.float32), [])
    in_place = x.copy()

    with np.errstate(over="ignore"):
        in_place *= x
        results = [x @ x, np.einsum("ij,ij->i", x, x), np.concatenate([x, x]) ** 2, in_place]
    assert all(np.isinf(result).all() and result.dtype == np.float32 for result in results)
    assert np.isfinite(x.astype(np.float32) ** 2).all()
