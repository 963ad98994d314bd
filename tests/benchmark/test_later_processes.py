"""What a test's later processes check. Each `process` gets a new subject, as a worker does."""

from contextlib import ExitStack

import pytest
import torch
from torch import nn

from experiments.catalogue.as_large import as_large
from pytest_dlbench import Dim, Input, frameworks, optimizers
from pytest_dlbench.benchmark.calls.call import Call
from pytest_dlbench.benchmark.process_state import process_state
from pytest_dlbench.benchmark.settings import BenchmarkSettings
from pytest_dlbench.benchmark.subjects.call import CallSubject
from pytest_dlbench.benchmark.subjects.optimizer import OptimizerSubject
from pytest_dlbench.checks import AnswerDigests, TrainingStep, search
from pytest_dlbench.errors import CheckFailed
from pytest_dlbench.settings import Cell
from tests.causal_model import VOCABULARY, CausalModel

RECOGNISED = "the checked answers of an earlier process"
X = Input(Dim("batch", 6), 8)
TOKENS = Input(Dim("batch", 2), Dim("seq", 6), integers=VOCABULARY)


class Tuned(nn.Module):
    """A sine whose output and gradient can be scaled, as if an autotuner had chosen other code."""

    def __init__(self, output=1.0, gradient=1.0, also_in_float64=False):
        super().__init__()
        self.factors = [output, gradient]
        self.also_in_float64 = also_in_float64
        self.calls = []

    def forward(self, x):
        self.calls.append((x.dtype, len(x)))
        is_exact = x.dtype == torch.float64 and not self.also_in_float64
        output, gradient = (1.0, 1.0) if is_exact else self.factors

        class Sine(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.save_for_backward(x)
                return x.sin() * output

            @staticmethod
            def backward(ctx, upstream):
                return upstream * ctx.saved_tensors[0].cos() * gradient

        return Sine.apply(x)


def model_with(layer, seed=0, **keywords):
    torch.manual_seed(seed)
    return CallSubject(
        Call(nn.Sequential(nn.Linear(8, 8), layer, nn.Linear(8, 4)), [X], model=True, **keywords)
    )


def language_model(fault=None):
    torch.manual_seed(0)
    return CallSubject(Call(CausalModel(fault), [TOKENS]))


def process(subject, phase, earlier=None, while_timed=lambda: None, shared=None):
    """Returns its check's record and its digests. With `earlier`, it is a later process."""
    settings = BenchmarkSettings(
        frameworks.load("torch"),
        Cell("torch", "cpu", "fp32", phase),
        [phase] if shared is None else ["forward", "backward"],
        seed=1,
        shared_checks={} if shared is None else shared,
        is_first_process=earlier is None,
        full_check=earlier is None,
        digests=AnswerDigests(earlier or []),
    )
    settings = subject.adjusted(settings)
    with process_state(settings), ExitStack() as cleanup:
        checked = subject.checked(settings, cleanup)
        checked.workloads()
        while_timed()
        checked.check_again()
    return checked.check, settings.digests.own


@pytest.fixture(autouse=True)
def no_shrinking(monkeypatch):
    monkeypatch.setattr(search, "SHRINK_SECONDS", 0)


@pytest.mark.parametrize("phase", ["forward", "backward", "train"])
def test_a_model_with_the_same_answers_runs_only_as_it_is_timed(phase):
    _, digests = process(model_with(Tuned()), phase)
    layer = Tuned()
    check, _ = process(model_with(layer), phase, digests)
    assert check.against == RECOGNISED
    assert set(layer.calls) == {(torch.float32, 6)}


@pytest.mark.parametrize(
    ("phase", "fault"),
    [
        ("forward", {"output": 1.01}),
        ("backward", {"gradient": 1.01}),
        ("backward", {"gradient": 1.05, "also_in_float64": True}),
        ("train", {"gradient": 1.01}),
    ],
)
def test_a_model_that_is_wrong_only_in_a_later_process_fails(phase, fault):
    _, digests = process(model_with(Tuned()), phase)
    with pytest.raises(CheckFailed, match=r"layer 1 \(Tuned\) is wrong"):
        process(model_with(Tuned(**fault)), phase, digests)


def test_a_fault_that_the_timed_weights_hide_is_not_recognised():
    def behind_zeros(layer):
        subject = model_with(layer)
        nn.init.zeros_(subject.call.fn[2].weight)
        return subject

    _, digests = process(behind_zeros(Tuned()), "forward")
    with pytest.raises(CheckFailed):
        process(behind_zeros(Tuned(output=1.5)), "forward", digests)


def test_a_recognised_forward_pass_does_not_vouch_for_the_backward_pass():
    first, later = {}, {}
    _, forward = process(model_with(Tuned()), "forward", shared=first)
    _, backward = process(model_with(Tuned()), "backward", shared=first)
    check, _ = process(model_with(Tuned(gradient=1.01)), "forward", forward, shared=later)
    assert check.against == RECOGNISED
    with pytest.raises(CheckFailed):
        process(model_with(Tuned(gradient=1.01)), "backward", backward, shared=later)


@pytest.mark.parametrize("phase", ["backward", "train"])
def test_other_right_answers_are_checked_at_the_timed_shape_and_then_known(phase):
    _, digests = process(model_with(Tuned()), phase)
    for layer, seed in ((Tuned(output=1 + 2**-23), 0), (Tuned(), 1)):
        check, more = process(model_with(layer, seed), phase, digests)
        assert "finite differences" in check.against
        check, _ = process(model_with(layer, seed), phase, digests + more)
        assert check.against == RECOGNISED


@pytest.mark.parametrize("is_later", [False, True])
@pytest.mark.parametrize("also_in_float64", [False, True])
@pytest.mark.parametrize("phase", ["forward", "backward", "train"])
def test_a_model_that_goes_wrong_while_it_is_timed_fails(phase, also_in_float64, is_later):
    digests = process(model_with(Tuned()), phase)[1] if is_later else None
    layer = Tuned(also_in_float64=also_in_float64)

    def go_wrong():
        layer.factors[phase == "backward"] = 1.5

    with pytest.raises(CheckFailed, match="after timing"):
        process(model_with(layer), phase, digests, go_wrong)


def test_other_rounding_after_timing_is_no_fault():
    _, digests = process(model_with(Tuned()), "backward")
    layer = Tuned()

    def round_otherwise():
        layer.factors[:] = [1 + 2**-23] * 2

    check, _ = process(model_with(layer), "backward", digests, round_otherwise)
    assert check.against == RECOGNISED


def adam_with_rate(rate):
    def make(weights):
        return torch.optim.Adam(weights, rate)

    return optimizers.Recipe(make, reference=optimizers.Adam(0.001))


def test_a_step_whose_optimizer_is_wrong_only_in_a_later_process_fails():
    _, digests = process(model_with(Tuned(), recipe=adam_with_rate(0.001)), "train")
    with pytest.raises(CheckFailed):
        process(model_with(Tuned(), recipe=adam_with_rate(0.0011)), "train", digests)


def test_a_recognised_step_is_not_worked_out_again(monkeypatch):
    _, digests = process(model_with(Tuned(), recipe=adam_with_rate(0.001)), "train")
    monkeypatch.setattr(TrainingStep, "checked_gradients", lambda *_: pytest.fail("it was"))
    process(model_with(Tuned(), recipe=adam_with_rate(0.001)), "train", digests)


def test_a_later_process_checks_an_optimizer_at_the_timed_shapes():
    check, _ = process(OptimizerSubject(adam_with_rate(0.001), [X]), "train", [])
    assert check.examples == 1
    with pytest.raises(CheckFailed):
        process(OptimizerSubject(adam_with_rate(0.0011), [X]), "train", [])


@pytest.mark.parametrize("phase", ["prefill", "decode"])
def test_cached_calls_are_recognised_unless_they_are_wrong(phase):
    _, digests = process(language_model(), phase)
    assert process(language_model(), phase, digests)[0].against == RECOGNISED
    with pytest.raises(CheckFailed):
        process(language_model("stale"), phase, digests)
    subject = language_model()

    def go_wrong():
        subject.call.fn.blocks[1].attention.fault = "stale"

    with pytest.raises(CheckFailed, match="after timing"):
        process(subject, phase, digests, go_wrong)


def test_a_large_kernel_is_compared_only_if_its_answers_are_new():
    def kernel(layer):
        x = Input(Dim("rows", 256), Dim("width", 64))
        return CallSubject(Call(lambda x: layer(x), [x], reference=torch.sin))

    with as_large():
        first, digests = process(kernel(Tuned()), "backward")
        later, _ = process(kernel(Tuned()), "backward", digests)
        assert first.compared
        assert not later.compared
        for fault in ({"output": 1.01}, {"gradient": 1.01}):
            with pytest.raises(CheckFailed) as failed:
                process(kernel(Tuned(**fault)), "backward", digests)
            assert "after timing" not in str(failed.value)


def test_workers_build_the_same_model_and_hand_on_its_digests(project):
    outcome = project.run(
        f"""
        @pytest.mark.dlbench(phases=["backward"])
        def test_model(dlbench):
            layers = torch.nn.Linear(16, 16), torch.nn.Tanh(), torch.nn.Linear(16, 4)
            result = dlbench(torch.nn.Sequential(*layers), X, model=True)
            with open({str(project.path / "checks.txt")!r}, "a") as file:
                print(result.check.against, file=file)
        """,
        "--dl-processes=2",
    )
    outcome.assert_outcomes(passed=1)
    first, later = (project.path / "checks.txt").read_text().splitlines()
    assert "finite differences" in first
    assert later == RECOGNISED
    assert project.results["test_model[torch-cpu-fp32-backward]"]["check"]["against"] == first
