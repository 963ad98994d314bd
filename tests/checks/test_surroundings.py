"""The check inside what other test code has set up."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from experiments.catalogue.parts import custom
from pytest_dlbench import CheckFailed, Dim, Input, check

steep_sine = custom(torch.sin, lambda g, x: 2 * g * x.cos())


@settings(max_examples=2, deadline=20, database=None)
@given(st.integers(2, 9))
def test_under_a_user_s_given_and_its_deadline(size):
    x = Input(Dim("size", size), Dim("width", 64))
    check(torch.sin, x, seed=100 + size)
    with pytest.raises(CheckFailed) as caught:
        check(steep_sine, x, seed=size)
    assert caught.value.failure.sizes == {"size": 1, "width": 1}


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_under_inference_mode(precision):
    with torch.inference_mode():
        model, table = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), torch.arange(1, 5)
        weight, before = model[0].weight, model[0].weight.clone()
        options = {"precision": precision, "seed": 0}
        passed = check(lambda x: model(x) * table, Input(8, 4), **options)
        assert "parameter model.0.weight" in passed.gradients
        with pytest.raises(CheckFailed, match="gradient"):
            check(lambda x: steep_sine(model(x)), Input(8, 4), **options)
    assert model[0].weight is weight
    assert weight.is_inference()
    assert torch.equal(weight, before)


def test_a_model_is_timed_in_inference_mode_with_frozen_flags(project):
    run = project.run(
        """
        torch.backends.disable_global_flags()

        @pytest.mark.dlbench(phases="all")
        def test_it(dlbench):
            with torch.inference_mode():
                model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(7)))
                assert dlbench(model, Input(Dim("batch", 2), 4)).flops >= 7 * 2 * 2 * 4 * 4
            assert torch.backends.flags_frozen()
            assert torch.backends.mkldnn.enabled
        """,
        subprocess=True,
    )
    run.assert_outcomes(passed=3)
