"""When other values clear a doubtful fault, and when they confirm it."""

import pytest

from pytest_dlbench.checks import retries
from pytest_dlbench.checks.examples import Example
from pytest_dlbench.checks.faults import Fault
from pytest_dlbench.checks.retries import KERNEL, LAYERS, Attempt

EXAMPLE = Example({"rows": 3}, seed=1, timed_values=True)
NO_ANSWER = Attempt()


def fault(tensor="output", doubtful=True):
    return Fault(f"{tensor} is wrong", "", tensor=tensor, doubtful=doubtful)


def failing(*faults):
    return Attempt(faults=faults or [fault()])


class Script:
    """Gives these attempts in turn, and notes the examples that it was asked to check."""

    def __init__(self, *attempts):
        self.left = list(attempts)
        self.asked = []

    def __call__(self, example):
        self.asked.append(example)
        return self.left.pop(0)


@pytest.mark.parametrize("rule", [KERNEL, LAYERS], ids=["kernel", "layers"])
def test_a_certain_fault_is_not_retried(rule):
    certain = fault("gradient", doubtful=False)
    with pytest.raises(Fault) as caught:
        retries.confirm([fault(), certain], EXAMPLE, Script(), rule)
    assert caught.value is certain


def test_a_kernel_is_cleared_by_two_passes_on_other_values_of_the_same_shape():
    script = Script(failing(), Attempt("first"), NO_ANSWER, Attempt("second"))
    assert retries.confirm([fault()], EXAMPLE, script, KERNEL) == "first"
    assert len({example.seed for example in (EXAMPLE, *script.asked)}) == 5
    assert all(e.sizes == EXAMPLE.sizes and not e.timed_values for e in script.asked)


@pytest.mark.parametrize(
    "attempts",
    [
        [failing(), failing(), failing()],
        [Attempt("once"), failing(), failing(), failing()],
        [Attempt("once"), failing(fault(doubtful=False))],
        [Attempt("once"), NO_ANSWER, NO_ANSWER, NO_ANSWER],
    ],
    ids=["two passes are out of reach", "one pass", "a certain fault", "no answers"],
)
def test_a_kernel_s_fault_counts_otherwise(attempts):
    script = Script(*attempts)
    with pytest.raises(Fault):
        retries.confirm([fault()], EXAMPLE, script, KERNEL)
    assert not script.left


def test_layers_are_cleared_by_one_pass_after_faults_in_different_tensors():
    script = Script(failing(fault("b")), Attempt("passed"))
    assert retries.confirm([fault("a")], EXAMPLE, script, LAYERS) == "passed"


def test_a_layer_s_fault_counts_when_it_repeats_in_the_same_tensor():
    repeated = fault("a")
    with pytest.raises(Fault) as caught:
        retries.confirm([fault("a")], EXAMPLE, Script(failing(fault("b"), repeated)), LAYERS)
    assert caught.value is repeated


def test_the_worst_fault_of_the_layers_last_attempt_counts():
    worst = fault("c")
    script = Script(failing(fault("b")), failing(worst, fault("a")))
    with pytest.raises(Fault) as caught:
        retries.confirm([fault("a")], EXAMPLE, script, LAYERS)
    assert caught.value is worst
