"""Gradients in evaluation mode, for a kernel and for a deep model."""

import pytest
import torch
from torch import nn

from experiments.catalogue.parts import custom
from pytest_dlbench import CheckFailed, Dim, Input, check

X = Input(Dim("batch", 8, min=4), 6)


class Norm(nn.BatchNorm1d):
    """Batch norm, with `frozen` in place of its evaluation mode."""

    def __init__(self, frozen):
        super().__init__(6)
        self.frozen = frozen

    def forward(self, x):
        if self.training:
            return super().forward(x)
        scale = (self.running_var + self.eps).rsqrt()
        return self.frozen(x - self.running_mean, scale) * self.weight + self.bias


def forgets_the_variance(x, scale):
    return custom(lambda x: x * scale, lambda g, x: g)(x)


def wrong_in_bf16(x, scale):
    return (
        custom(torch.clone, lambda g, x: g * (1.5 if g.dtype == torch.bfloat16 else 1))(x) * scale
    )


def raises_in_backward(x, scale):
    def backward(g, x):
        raise RuntimeError("backward can only be called in training mode")

    return custom(lambda x: x * scale, backward)(x)


def records_nothing(x, scale):
    with torch.no_grad():
        return x * scale


def alone(layer):
    return layer


def deep(layer):
    hidden = [part for _ in range(3) for part in (nn.Linear(6, 6), nn.Tanh())]
    return nn.Sequential(*hidden, layer, *(nn.Linear(6, 6) for _ in range(3)))


@pytest.mark.parametrize("around", [alone, deep])
@pytest.mark.parametrize("has_reference", [False, True])
class TestEvaluationMode:
    @pytest.fixture
    def checked(self, around, has_reference):
        def run(frozen, **options):
            reference = around(nn.BatchNorm1d(6)) if has_reference else None
            return check(around(Norm(frozen)), X, reference=reference, seed=0, **options)

        return run

    def test_a_right_gradient_passes(self, checked):
        assert not [note for note in checked(torch.mul).notes if "evaluation" in note]

    @pytest.mark.parametrize(
        ("frozen", "precision"), [(forgets_the_variance, "fp32"), (wrong_in_bf16, "bf16")]
    )
    def test_a_wrong_one_fails(self, checked, frozen, precision):
        with pytest.raises(CheckFailed, match=r"(gradient|backward pass) .*evaluation mode"):
            checked(frozen, precision=precision)

    @pytest.mark.parametrize(
        ("frozen", "note"),
        [(raises_in_backward, "no backward pass in"), (records_nothing, "are absent in")],
    )
    def test_code_without_one_passes_with_a_note(self, checked, frozen, note):
        assert f"{note} evaluation mode" in " ".join(checked(frozen).notes)


def test_a_reference_for_training_alone_serves_the_backward_phase(project):
    run = project.run("""
        @pytest.mark.dlbench(phases="backward")
        def test_it(dlbench):
            norm = torch.nn.BatchNorm1d(4)
            reference = lambda x: F.batch_norm(x, None, None, norm.weight, norm.bias, True)
            notes = dlbench(norm, Input(8, 4), reference=reference).check.notes
            assert "the reference does not describe evaluation mode" in notes
        """)
    run.assert_outcomes(passed=1)
