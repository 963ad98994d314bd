"""Several rivals: each is checked and raced, and one that fails marks only its own cell."""

from functools import partial

import pytest
import torch

from pytest_dlbench import Dim, Input, frameworks, optimizers
from pytest_dlbench.benchmark.calls.call import Call
from pytest_dlbench.benchmark.run import run
from pytest_dlbench.benchmark.settings import BenchmarkSettings
from pytest_dlbench.benchmark.subjects.call import CallSubject
from pytest_dlbench.benchmark.subjects.optimizer import OptimizerSubject
from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.results.records import Timing, from_json, to_json
from pytest_dlbench.settings import Cell, TimingSettings

X = Input(Dim("rows", 8), 16)


def timing(subject, phase="forward", precision="fp32", progress=lambda text: None):
    cell = Cell("torch", "cpu", precision, phase)
    quick = TimingSettings(max_time=0.01)
    settings = BenchmarkSettings(
        frameworks.load("torch"), cell, [phase], 1, quick, progress=progress
    )
    return run(CallSubject(subject) if isinstance(subject, Call) else subject, settings).timing


def outcomes(found):
    return {one.name: one.outcome for one in found.untimed_rivals}


def slow_sin(x):
    return [x.sin() for _ in range(100)][-1]


def unsupported(x):
    raise NotImplementedError("needs another card")


def test_all_are_sampled_in_the_same_rounds_and_failures_are_named():
    rivals = {
        "slow": slow_sin,
        "cos": torch.cos,
        "raises": unsupported,
        "huge": lambda x: torch.empty(2**50) + x,
        "overwrites": torch.sin_,
        "same": lambda x: x.sin(),
    }
    found = timing(Call(torch.sin, [X], reference=lambda x: x.sin(), rival=rivals))
    assert [one.name for one in found.rivals] == ["slow", "same"]
    assert {len(one.samples) for one in found.rivals} == {len(found.samples)}
    assert found.rival == min(found.rivals, key=lambda one: one.speedup.value)
    assert outcomes(found) == {
        "cos": "wrong",
        "raises": "unsupported",
        "huge": "out of memory",
        "overwrites": "wrong",
    }
    assert "needs another card" in found.untimed_rivals[1].reason


def test_with_no_reference_a_rival_only_differs():
    found = timing(Call(torch.sin, [X], rival={"cos": torch.cos}))
    assert outcomes(found) == {"cos": "differs"}
    assert (found.rival, found.missing["rival"]) == (None, "no rival could be timed")


@pytest.mark.parametrize("stage", ["warming up", "timing", "checking again"])
@pytest.mark.parametrize(
    ("late", "outcome"), [(torch.cos, "differs"), (unsupported, "unsupported")]
)
def test_one_that_fails_after_its_check_loses_its_time(stage, late, outcome):
    seen = []

    def progress(text):
        if text.startswith(stage):
            seen.append(text)

    rivals = {"turns bad": lambda x: late(x) if seen else x.sin(), "same": torch.sin}
    found = timing(Call(torch.sin, [X], rival=rivals), progress=progress)
    assert outcomes(found) == {"turns bad": outcome}
    assert [one.name for one in found.rivals] == ["same"]
    assert len(found.rival.samples) == len(found.samples)


def test_a_gradient_counts_only_in_the_backward_phase():
    call = Call(torch.sin, [X], rival={"no gradient": lambda x: x.detach().sin()})
    assert outcomes(timing(call)) == {}
    assert outcomes(timing(call, "backward")) == {"no gradient": "unsupported"}


def test_each_has_its_own_memory_and_error():
    def wasteful(x):
        return x.sin() + 0 * torch.ones(2**23, dtype=x.dtype)[0]

    rivals = {"wasteful": wasteful, "rough": lambda x: x.sin() * (1 + 1e-3)}
    found = timing(Call(torch.sin, [X], rival=rivals, tolerance="1%"))
    wasteful, rough = found.rivals
    assert wasteful.peak_memory > 2**24 > max(found.peak_memory, rough.peak_memory)
    assert rough.error == pytest.approx(1e-3, rel=0.01)
    assert 0 < found.error == wasteful.error < 1e-7
    assert rough.against == "the test's own code in fp64"


@pytest.mark.parametrize("phase", ["forward", "backward", "train"])
def test_rivals_may_share_a_module_and_it_is_put_back(phase):
    ours, theirs = torch.nn.Linear(16, 4), torch.nn.Linear(16, 4)
    before = [weight.clone() for weight in (ours.weight, theirs.weight)]
    rivals = {"a": theirs, "bad": lambda x: -theirs(x), "b": theirs, "own": lambda x: ours(x)}
    found = timing(Call(ours, [X], rival=rivals), phase, "bf16")
    assert outcomes(found) == {"bad": "differs"}
    assert all(map(torch.equal, before, (ours.weight, theirs.weight)))


class Transposed(torch.nn.Module):
    def __init__(self, linear, scale=1):
        super().__init__()
        self.weight = torch.nn.Parameter(linear.weight.detach().T * scale)

    def forward(self, x):
        return x @ self.weight


@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.parametrize("width", [16, 24])
def test_a_module_may_store_the_same_weights_in_another_way(phase, width):
    ours, reference = (torch.nn.Linear(16, width, bias=False) for _ in range(2))
    rivals = {"right": Transposed(ours), "other weights": Transposed(ours, 1.01)}
    found = timing(Call(ours, [X], reference=reference, rival=rivals), phase)
    assert outcomes(found) == {"other weights": "wrong"}
    assert found.rival.parameters == 16 * width


@pytest.mark.parametrize("used", [torch.Tensor.detach, torch.square, torch.ones_like])
def test_weights_of_one_do_not_hide_a_rivals_wrong_gradient(used):
    ours, theirs = torch.nn.RMSNorm(16, 1e-6), torch.nn.RMSNorm(16, 1e-6)
    theirs.forward = lambda x: torch.rms_norm(x, [16], used(theirs.weight), 1e-6)
    assert outcomes(timing(Call(ours, [X], rival={"it": theirs}), "backward")) == {"it": "differs"}


def test_optimizers_race_too():
    rivals = {"loop": partial(torch.optim.Adam, foreach=False), "other": optimizers.Adam(beta1=0.8)}
    found = timing(OptimizerSubject(optimizers.Recipe(optimizers.Adam()), [X], rivals), "train")
    assert ([one.name for one in found.rivals], outcomes(found)) == (["loop"], {"other": "wrong"})


@pytest.mark.parametrize(
    ("rival", "message"),
    [([torch.sin], "as a dict"), ({1: torch.sin}, "a name as text"), ({"a": None}, "'a' is None")],
)
def test_what_is_no_rival_is_refused(rival, message):
    with pytest.raises(DlbenchError, match=message):
        Call(torch.sin, [X], rival=rival)


def test_a_file_with_only_the_one_rival_reads_as_a_race():
    saved = to_json(timing(Call(torch.sin, [X], rival=slow_sin)))
    del saved["rivals"]
    assert [one.name for one in from_json(Timing, saved).rivals] == ["slow_sin"]


def test_min_speedup_is_against_the_fastest_that_is_right(project):
    source = """
        def slow(x):
            return [x.sin() for _ in range(200)][0]

        pytestmark = pytest.mark.dlbench(phases="forward", min_speedup=10)

        def test_one_is_as_fast(dlbench):
            dlbench(torch.sin, X, rival={"slow": slow, "same": torch.sin})

        def test_the_fast_one_is_wrong(dlbench):
            dlbench(torch.sin, X, rival={"slow": slow, "cos": torch.cos})

        def test_none_is_right(dlbench):
            dlbench(torch.sin, X, rival={"cos": torch.cos})
    """
    result = project.run(source)
    result.assert_outcomes(failed=1, passed=1, skipped=1)
    result.stdout.fnmatch_lines(["The speed-up over same is *", "*min_speedup was not tested*"])
