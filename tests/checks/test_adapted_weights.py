"""Low-rank adapters on frozen weights, and weights that a parametrization makes."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

from pytest_dlbench import CheckFailed, Dim, Input, check
from tests.checks.test_model_check import Scaled

X = Input(Dim("batch", 4), 16)


class Adapted(nn.Module):
    """As in LoRA, B starts at zero. Until it moves, no gradient reaches A."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.base = nn.Linear(16, 16).requires_grad_(False)
        self.dropout = nn.Dropout(dropout)
        self.a, self.b = nn.Linear(16, 2, bias=False), nn.Linear(2, 16, bias=False)
        nn.init.zeros_(self.b.weight)
        self.between = lambda h: h

    def forward(self, x):
        return self.base(x) + self.b(self.between(self.a(self.dropout(x))))


def adapted(depth, dropout=0.0):
    return nn.Sequential(*(Adapted(dropout) for _ in range(depth)))


@pytest.mark.parametrize("depth", [1, 3])
def test_an_adapter_with_dropout_passes_and_only_it_is_differentiated(depth):
    record = check(adapted(depth, dropout=0.2), X, seed=1)
    weights = [f"parameter {index}.{name}.weight" for index in range(depth) for name in "ab"]
    assert record.gradients == ["input 0", *weights]


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(("depth", "named"), [(1, "gradient of"), (3, r"layer 0 \(Adapted\)")])
def test_a_fault_behind_a_weight_of_zeros_is_caught(depth, named, precision):
    model = adapted(depth)
    model[0].between = lambda h: Scaled.apply(h, ())
    with pytest.raises(CheckFailed, match=named):
        check(model, X, precision=precision, seed=1)


@pytest.mark.parametrize("depth", [1, 3])
def test_a_fault_behind_zeros_is_caught_in_the_forward_pass(depth):
    model = adapted(depth)
    model[0].between = lambda h: 1.05 * h
    with pytest.raises(CheckFailed):
        check(model, X, reference=adapted(depth), gradients=False, seed=1)


@pytest.mark.parametrize("depth", [1, 7])
@pytest.mark.parametrize(
    "parametrize",
    [parametrizations.weight_norm, parametrizations.spectral_norm, nn.utils.spectral_norm],
)
def test_a_parametrized_weight_passes_unless_its_gradient_is_wrong(parametrize, depth):
    model = nn.Sequential(*(parametrize(nn.Linear(16, 16)) for _ in range(depth)))
    before = {name: value.clone() for name, value in model.state_dict().items()}
    check(model, X, seed=1)
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())
    model[0].register_forward_hook(lambda module, args, y: Scaled.apply(y, ()))
    with pytest.raises(CheckFailed):
        check(model, X, seed=1)


@pytest.mark.parametrize("depth", [1, 3])
def test_dora_may_treat_its_norm_as_a_constant(depth):
    peft = pytest.importorskip("peft")
    base = nn.Sequential(*(nn.Linear(16, 16) for _ in range(depth)))
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules=r"\d", r=2, use_dora=True))
    check(model, X, seed=1)
    base[0].lora_A["default"].register_forward_hook(lambda module, args, y: Scaled.apply(y, ()))
    with pytest.raises(CheckFailed):
        check(model, X, seed=1)
