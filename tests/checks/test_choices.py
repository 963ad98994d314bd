import itertools

import pytest
import torch.nn.functional as F

from pytest_dlbench import CheckFailed, Choice, Derived, Dim, Input, check
from pytest_dlbench.checks import Choices

WIDTH = Dim("width", 16)
X = Input(Dim("rows", 8), WIDTH)


@pytest.mark.parametrize("counts", [(3,), (2, 2), (2, 2, 2), (4, 3, 2, 2, 1), (2,) * 8])
def test_every_value_and_every_pair_is_tried_in_few_combinations(counts):
    choices = Choices([Choice(*range(count)) for count in counts], {})
    tried = [choices.timed, *choices.others()]
    for size in (1, 2):
        for positions in itertools.combinations(range(len(counts)), size):
            wanted = set(itertools.product(*(range(counts[at]) for at in positions)))
            assert {tuple(one[at] for at in positions) for one in tried} == wanted
    assert len(tried) == len(set(tried)) <= 14


def scaled(x, double, negate, shift):
    return x * (2 if double else 1) * (-1 if negate else 1) + shift


def test_a_fault_in_two_options_together_is_caught_and_the_others_are_shrunk():
    def kernel(x, double, negate, shift):
        return scaled(x, double, negate and not double, shift)

    options = {
        "double": Choice(False, True),
        "negate": Choice(False, True),
        "shift": Choice(0, 1, 2),
    }
    with pytest.raises(
        CheckFailed, match=r"^With double=True, negate=True, shift=0: output is wrong"
    ):
        check(kernel, X, kwargs=options, reference=scaled)


def test_a_choice_may_change_the_outputs_the_randomness_and_the_tensors():
    def kernel(x, bias, p, with_sum):
        y = F.dropout(x if bias is None else x + bias, p)
        return (y, y.sum()) if with_sum else y

    arguments = X, Choice(None, Input(WIDTH)), Choice(0.0, 0.5), Choice(False, True)
    passed = check(kernel, *arguments, reference=lambda *args: kernel(*args))
    assert passed.choices[0] == "input 1=None, input 2=0.0, input 3=False"
    assert len(passed.choices) >= 4


def test_one_choice_has_one_value_wherever_it_is_used():
    seen = set()
    base = Choice(2, 10)

    def kernel(x, given, table):
        seen.add((given, table["square"]))
        return x * given

    check(kernel, X, base, {"square": Derived(lambda n: n * n, base)})
    assert seen == {(2, 4), (10, 100)}


def test_only_the_first_value_is_timed_and_a_wrong_other_fails_the_test(project):
    source = """
    from pytest_dlbench import Choice

    @pytest.mark.parametrize("other", [torch.cos, Wrong.apply], ids=["right", "wrong"])
    def test_it(dlbench, other):
        used = []
        layer = torch.nn.Linear(16, 16)

        def kernel(x, activation):
            used.append(activation)
            return activation(layer(x))

        dlbench(kernel, Input(Dim("rows", 8), 16), kwargs={"activation": Choice(torch.sin, other)})
        assert used[0] is used[-1] is torch.sin
    """
    result = project.run(source)
    result.assert_outcomes(passed=2, failed=2)
    result.stdout.fnmatch_lines(["With activation=apply: gradient of * is wrong*"])
    for saved in project.results.values():
        assert saved["check"]["choices"] == ["activation=sin", "activation=cos"]
