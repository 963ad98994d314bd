"""Code that draws random numbers gets other layouts too, and may draw other numbers in them."""

import pytest
import torch
import torch.nn.functional as F

from experiments.catalogue.parts import MATRIX, custom, raw
from pytest_dlbench import CheckFailed, Input, check
from pytest_dlbench.checks import thresholds


def dropout(x):
    return F.dropout(x, 0.2)


def dropout_by_position(x):
    return x * (torch.rand(x.shape, dtype=torch.float32) > 0.2) / 0.8


def in_memory_order(x):
    return x * torch.empty_like(x, dtype=torch.float32).uniform_().gt(0.2) / 0.8


@pytest.mark.parametrize("reference", [dropout, None])
def test_dropout_that_ignores_strides_fails(reference):
    with pytest.raises(CheckFailed, match=r"wrong distribution .*input 0 transposed"):
        check(lambda x: dropout(raw(x)), MATRIX, reference=reference)


def test_a_gradient_is_compared_where_the_layout_changes_no_draw():
    scale = custom(lambda x: x * x, lambda g, x: 2 * g * raw(x))
    with pytest.raises(CheckFailed, match=r"gradient of input 0 .*input 0 transposed"):
        check(
            lambda x: dropout_by_position(scale(x)),
            MATRIX,
            reference=lambda x: dropout_by_position(x * x),
        )


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("fn", [dropout, dropout_by_position, in_memory_order])
def test_another_draw_in_another_layout_passes(fn, precision):
    record = check(fn, MATRIX, reference=lambda x: dropout(x), precision=precision)
    assert "input 0 transposed" in record.layouts


def test_a_refused_layout_is_recorded():
    record = check(lambda x: dropout(x.view(-1)), MATRIX)
    assert "input 0 transposed" in record.refused


def test_large_fixed_sizes_keep_their_layout(monkeypatch):
    monkeypatch.setattr(thresholds, "HOST_EXAMPLE", 64)
    record = check(dropout, Input(8, 16))
    assert "draws random numbers, so inputs keep their timed layout" in record.notes
