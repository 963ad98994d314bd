"""The comparison of two profiles, on made-up times."""

import pytest

from pytest_dlbench.compare.causes import ranking
from pytest_dlbench.compare.causes.profiles import CodePlace, LineTime, OperatorUse, SideProfile
from pytest_dlbench.profiling import Operand
from pytest_dlbench.report import causes
from pytest_dlbench.results.records import Explanation

ROUNDS = 11
SQUARE = Operand("fp32", (8, 8))


def use(name, ms, runs=1, operands=(SQUARE,), role="compute", **more):
    seconds = [one / 1000 for one in ms] if isinstance(ms, list) else [ms / 1000] * ROUNDS
    return OperatorUse(name, role, runs, seconds, operands, **more)


def side(*uses, outside=0.1, **more):
    outsides = [outside / 1000] * ROUNDS
    whole = [sum(parts) for parts in zip(outsides, *(one.seconds for one in uses), strict=True)]
    return SideProfile(whole, outsides, list(uses), **more)


def explain(old, new, old_ms=10.1, new_ms=15.1):
    return ranking.explain(Explanation(old_ms / 1000, new_ms / 1000), old, new)


@pytest.mark.parametrize(
    ("now", "kind", "words"),
    [
        (side(use("mm", 10), use("sort", 5)), "added", "Adds sort"),
        (side(use("mm", 10), use("clone", 5, role="copy")), "copy", "extra copy of fp32[8, 8]"),
        (side(use("mm", 10), use("item", 0, role="wait"), outside=5.1), "wait", "in item"),
        (side(use("mm", 15, runs=1.5)), "more calls", "1.5 times in place of 1"),
        (side(use("mm", 15)), "slower", "1.50× the time"),
        (side(use("mm", 15), threads=1), "threads", "to 1"),
        (side(use("mm", 15, operands=(Operand("fp64", (8, 8)),))), "dtype", "fp64 for fp32"),
        (side(use("mm", 15, operands=(Operand("fp32", (8, 8), (1, 8)),))), "strides", "[1, 8]"),
        (side(use("mm", 15, operands=(Operand("fp32", (9, 8)),))), "shapes", "fp32[9, 8]"),
        (side(use("mm", 15, inner=("plain",))), "other kernel", "with plain"),
        (side(use("einsum", 15)), "replaced", "einsum in place of mm"),
        (side(use("mul", 9), use("sum", 6)), "lost fusion", "mul and sum in place of mm"),
        (side(use("mm", 10), outside=5.1, graph_breaks=["a print"]), "graph break", "a print"),
        (side(use("mm", 10), outside=5.1, compilations=1), "recompilation", "every call"),
    ],
)
def test_each_kind_of_cause_is_told_apart(now, kind, words):
    found = explain(side(use("mm", 10)), now)
    (cause,) = found.causes
    assert (cause.kind, cause.seconds) == (kind, pytest.approx(0.005))
    assert words in cause.text
    assert not found.falls_short


def test_the_three_largest_are_kept_in_order():
    added = [use(name, ms) for name, ms in {"a": 0.5, "b": 2.5, "c": 0.8, "d": 1.2}.items()]
    found = explain(side(use("mm", 10)), side(use("mm", 10), *added))
    assert [cause.text for cause in found.causes] == ["Adds b.", "Adds d.", "Adds c."]
    assert found.accounted == pytest.approx(0.9)


def test_noise_is_no_cause_and_the_failure_says_so():
    found = explain(side(use("mm", 10)), side(use("mm", [15, 15, 9] * 3 + [15, 9])))
    assert found.causes == []
    assert "does not account for the slowdown" in "\n".join(causes.for_failure(found))


def test_a_process_s_bias_does_not_outrank_an_added_operator():
    found = explain(side(use("mm", 10)), side(use("mm", 11.5), use("sort", 1.2)), new_ms=11.1)
    assert [cause.kind for cause in found.causes] == ["added"]


def test_only_the_slower_layer_is_named():
    old = side(use("mm", 5, layer="a"), use("mm", 5, layer="b"))
    (cause,) = explain(old, side(use("mm", 5, layer="a"), use("mm", 10, layer="b"))).causes
    assert cause.layers == ["b"]


def test_python_s_line_is_the_one_that_grew_even_if_others_have_moved():
    def line(number, text, seconds):
        return LineTime(CodePlace("k.py", number, "f", text), seconds, 1)

    old = side(use("mm", 10), lines=[line(1, "dear()", 9)])
    new = side(use("mm", 10), outside=5.1, lines=[line(1, "new()", 5), line(2, "dear()", 9)])
    (cause,) = explain(old, new).causes
    assert (cause.kind, cause.source) == ("python", "k.py:1")
    assert cause.text.startswith("The operators are the same")


@pytest.mark.parametrize("shown", [True, False])
def test_waits_are_counted_only_if_the_profiler_shows_them(shown):
    found = explain(side(use("mm", 10), shows_waits=shown), side(use("mm", 15), shows_waits=shown))
    assert ("waits for the device" in [total.name for total in found.totals]) is shown
