"""A compiled model that draws other random numbers than the eager one is checked as it is timed."""

import pytest
import torch
from torch import nn

from pytest_dlbench import CheckFailed, Dim, Input, frameworks
from pytest_dlbench.benchmark.calls.call import Call
from pytest_dlbench.benchmark.run import run as run_benchmark
from pytest_dlbench.benchmark.settings import BenchmarkSettings
from pytest_dlbench.benchmark.subjects.call import CallSubject
from pytest_dlbench.checks.model import own_draws
from pytest_dlbench.optimizers import Adam, Recipe
from pytest_dlbench.settings import Cell, TimingSettings
from tests.checks.test_model_check import Scaled

ROWS = Input(Dim("batch", 16), 32)


def run(model, phase, precision="fp32", **options):
    cell = Cell("torch", "cpu", precision, phase, "compile")
    timing = TimingSettings(max_time=0.01)
    settings = BenchmarkSettings(frameworks.load("torch"), cell, [phase], 0, timing)
    return run_benchmark(CallSubject(Call(model, [ROWS], model=True, **options)), settings)


class Dropout(nn.Module):
    """Stands for compiled dropout. `fault` is in the timed code, or in both compilations."""

    def __init__(self, fault=None, in_both=False):
        super().__init__()
        self.fault, self.in_both, self.is_compiled = fault, in_both, False

    def forward(self, x):
        from torch._inductor import config

        has_own_draws = self.is_compiled and not config.fallback_random
        fault = self.fault if has_own_draws or (self.is_compiled and self.in_both) else None
        if not self.training:
            return x
        generator = torch.Generator().manual_seed(0) if fault == "constant" else None
        draws = torch.rand(x.shape, generator=generator)
        draws = 1 - draws if has_own_draws else draws
        y = x * (draws > (0.5 if fault == "rate" else 0.2)) / 0.8
        if fault == "mask":
            other = x * (draws.flip(0) > 0.2) / 0.8
            return y.detach() + (other - other.detach())
        return Scaled.apply(y, ()) if fault == "gradient" else y


@pytest.fixture
def network(monkeypatch):
    pytest.importorskip("torch._inductor.config")
    pytest.importorskip("torch._dynamo")

    def build(dropout):
        def compiled(fn, *args):
            dropout.is_compiled = True
            try:
                return fn(*args)
            finally:
                dropout.is_compiled = False

        monkeypatch.setattr(torch, "compile", lambda fn, **_: lambda *args: compiled(fn, *args))
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(32, 32), nn.Tanh(), dropout, nn.Linear(32, 32))

    return build


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    ("phase", "recipe"), [("backward", None), ("train", None), ("train", Recipe(Adam()))]
)
def test_other_draws_pass(network, phase, recipe, precision):
    assert own_draws.NOTE in run(network(Dropout()), phase, precision, recipe=recipe).check.notes


@pytest.mark.parametrize("phase", ["backward", "train"])
@pytest.mark.parametrize(
    ("fault", "in_both", "message"),
    [
        ("gradient", True, "(gradient|update) of .* is wrong"),
        ("mask", True, "(gradient|update) of .* is wrong"),
        ("rate", True, "(output|loss) is wrong"),
        ("gradient", False, "compiled backward pass is wrong"),
        ("mask", False, "compiled backward pass is wrong"),
        ("rate", False, "wrong distribution"),
        ("constant", False, "is not random"),
    ],
)
def test_a_fault_in_the_compiled_code_is_caught(network, fault, in_both, message, phase):
    with pytest.raises(CheckFailed, match=message):
        run(network(Dropout(fault, in_both)), phase)


def test_a_fault_that_comes_with_use_is_caught(network, monkeypatch):
    from pytest_dlbench.checks import ModelChecker

    dropout, check_again = Dropout(), ModelChecker.check_again

    def after_going_wrong(checker):
        dropout.fault = "gradient"
        check_again(checker)

    monkeypatch.setattr(ModelChecker, "check_again", after_going_wrong)
    with pytest.raises(CheckFailed, match="after timing"):
        run(network(dropout), "backward")


def test_the_timed_code_is_compiled_once_and_with_the_users_settings():
    from torch._inductor import config

    calls = []

    def backend(graph, _):
        has_eager_draws = config.fallback_random

        def run_graph(*args):
            calls.append(has_eager_draws)
            if not has_eager_draws:
                torch.rand(1)
            return graph(*args)

        return run_graph

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 32), nn.Dropout(0.2), nn.Linear(32, 32))
    cell = Cell("torch", "cpu", "fp32", "backward")
    timing = TimingSettings(max_time=0.01)
    settings = BenchmarkSettings(frameworks.load("torch"), cell, ["backward"], 0, timing)
    call = Call(torch.compile(model, backend=backend), [ROWS], model=True)
    assert own_draws.NOTE in run_benchmark(CallSubject(call), settings).check.notes
    # Once for the first call, and once for the values of the check after timing.
    assert calls.count(True) == 2
    assert not torch.is_deterministic_algorithms_warn_only_enabled()
