"""Sizes above the timed ones, which `Dim(max=)` declares."""

from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from experiments.catalogue.parts import custom
from pytest_dlbench import CheckFailed, Dim, Input, check
from pytest_dlbench.checks.large import largest, slicing
from pytest_dlbench.host_memory import available_memory, failing_beyond

ROWS = Dim("rows", 8, max=5000)
X = Input(ROWS, 64)
# Stands for 2^31. Row 4096 is the first past it.
WRAP = 2**18


@pytest.fixture(autouse=True)
def offsets_wrap_sooner(monkeypatch):
    for module in (slicing, largest):
        monkeypatch.setattr(module, "WRAPS", (WRAP, 2 * WRAP))


def wrapped(rows):
    return rows * 64 % WRAP // 64


def failure(*args, **options):
    with pytest.raises(CheckFailed) as failed:
        check(*args, seed=0, **options)
    return failed.value.failure


def test_an_offset_that_wraps_is_caught_only_if_the_test_declares_that_size():
    def kernel(x):
        return x[wrapped(torch.arange(len(x)))].sin()

    found = failure(kernel, X, reference=torch.sin)
    assert found.sizes["rows"] > found.worst_index[0] >= 4096
    assert check(kernel, Input(Dim("rows", 8, max=4096), 64), reference=torch.sin).left_out == []


def test_so_is_one_in_a_table_that_is_looked_up():
    inputs = Input(Dim("tokens", 1), integers=ROWS), X
    found = failure(lambda index, table: table[wrapped(index)], *inputs, reference=F.embedding)
    assert found.tensor == "output"
    assert "among zeros" in found.message


def test_so_is_one_in_the_gradient_of_a_mean_where_drawn_values_do_not_fit(monkeypatch):
    monkeypatch.setattr(largest.LargestSizes, "_check_drawn", mock.Mock(side_effect=MemoryError))

    def backward(g, x):
        return (2 * g * x / x.numel())[wrapped(torch.arange(len(x)))]

    def loss(x):
        return x.square().mean()

    found = failure(custom(loss, backward), X, reference=loss)
    assert found.tensor == "gradient of input 0"
    assert "among zeros" in found.message


@pytest.mark.parametrize(
    ("fn", "x", "how"),
    [
        (lambda x: x.softmax(1), X, "among zeros"),
        (lambda x: x.softmax(0), X, "every element"),
        (lambda x: x * torch.arange(len(x))[:, None], X, "every element"),
        (lambda x: x * (torch.arange(len(x))[:, None] < 300), X, "every element"),
        (lambda x: x.log(), Input(ROWS, 64, low=0.5), "every element"),
    ],
    ids=["rows", "columns", "position", "far position", "no zeros"],
)
def test_correct_code_passes_at_the_largest_size(fn, x, how):
    passed = check(lambda x: fn(x), x, reference=fn, seed=0)
    assert [text for text in passed.compared if "backward at rows=5000" in text and how in text]
    assert passed.left_out == []


def test_a_result_that_zeros_would_change_is_checked_with_drawn_values():
    def outputs(rows):
        return lambda x: (2 * x, x[:rows].logsumexp(0))

    assert failure(outputs(4500), X, reference=outputs(None)).tensor == "output[1]"


def test_a_kernel_that_does_not_fit_at_its_largest_size_passes_with_the_size_that_did():
    def kernel(x):
        if len(x) > 2000:
            raise MemoryError
        return x.sin()

    passed = check(kernel, X, reference=torch.sin, gradients=False)
    assert passed.left_out[0] == (
        "forward was not checked from rows=4137 up: it does not fit in memory"
    )


def test_each_dimension_reaches_its_largest_size_if_they_cannot_together():
    seen = set()

    def kernel(x):
        if x.numel() > 50_000:
            raise MemoryError
        seen.update(x.shape)
        return x.sin()

    check(kernel, Input(ROWS, Dim("width", 8, max=3000)), reference=torch.sin, gradients=False)
    assert {5000, 3000} <= seen


def test_a_size_that_would_take_too_long_is_not_started():
    assert largest._expected_seconds([(100, 1.0), (400, 16.0)], 1600) == pytest.approx(256)
    assert largest._expected_seconds([(100, 1.0), (400, 1.0)], 1600) == pytest.approx(4)


def test_the_host_runs_out_of_memory_with_an_error_and_recovers():
    count = available_memory() // 10
    with pytest.raises(MemoryError), failing_beyond(0.01):
        np.empty(count, np.uint8)
    assert np.empty(count, np.uint8).size == count
