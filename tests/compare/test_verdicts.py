"""The statistics, on simulated ratios."""

import math
import random
import statistics

import pytest

from pytest_dlbench.compare import side_by_side, stored
from pytest_dlbench.compare.verdicts import fails_gate, gate_objection
from pytest_dlbench.report import units
from pytest_dlbench.report import verdicts as text
from pytest_dlbench.results.records import (
    BenchmarkTime,
    Conditions,
    Estimate,
    Identity,
    Measurement,
    Result,
    Run,
    Source,
    Timing,
    Verdict,
)
from pytest_dlbench.settings import Limits, fraction
from pytest_dlbench.workers.scheduler import ratio_in_process


def gate(rng, true_ratio, bias, suite_size, limit=None):
    ratios = []
    while not side_by_side.is_settled(ratios, limit, suite_size):
        ratios.append(true_ratio * math.exp(rng.gauss(0, bias)))
    return side_by_side.verdict(ratios, limit, suite_size)


@pytest.mark.parametrize(
    ("true_ratio", "bias", "outcome"),
    [
        (1.0, 0.01, "same"),
        (1.1, 0.01, "slower"),
        (0.8, 0.01, "faster"),
        (1.03, 0.2, "inconclusive"),
    ],
)
def test_outcomes(true_ratio, bias, outcome):
    rng = random.Random(0)
    outcomes = [gate(rng, true_ratio, bias, 8).outcome for _ in range(40)]
    assert outcomes.count(outcome) >= 34


def test_false_alarms_stay_rare_in_a_large_noisy_suite():
    rng = random.Random(0)
    red = [any(gate(rng, 1.0, 0.06, 500).regressed for _ in range(500)) for _ in range(6)]
    assert not any(red)


def test_one_wild_process_does_not_hide_a_slowdown():
    ratios = [1.10, 1.11, 1.09, 0.6, 1.10, 1.12]
    assert side_by_side.verdict(ratios, None, 8).outcome == "slower"


WILD = [2.02, 1.97, 35.0, 2.0, 0.05, 1.99, 18.0, 2.01, 1.96, 60.0, 2.03, 1.98]


def test_a_third_of_wild_pairs_does_not_hide_a_slowdown():
    found = side_by_side.verdict(WILD, None, 12)
    assert found.outcome == "slower"
    assert found.ratio.value == pytest.approx(2, rel=0.02)


def test_wild_pairs_clear_unchanged_code_only_if_others_disturbed_them():
    unchanged = [ratio / 2 for ratio in WILD]
    assert side_by_side.verdict(unchanged, None, 12, disturbed=True).outcome == "same"
    assert side_by_side.verdict(unchanged, None, 12, disturbed=False).unproven


@pytest.mark.parametrize(("ratios", "fails"), [([1, 4] * 12, True), ([0.9, 1.25] * 12, False)])
def test_inconclusive_fails_with_an_estimate_past_twice_the_limit(ratios, fails):
    found = side_by_side.verdict(ratios, None, 12)
    assert found.outcome == "inconclusive"
    assert fails_gate(found, strict=False) is fails
    assert ("not shown to be within the limit" in text.sentence(found, "main")) is fails
    assert side_by_side.is_settled(ratios[:12], None, 12) is fails
    assert not side_by_side.is_settled(ratios[:12], None, 12, disturbed=True)
    assert side_by_side.is_settled(ratios, None, 12)


@pytest.mark.parametrize(
    ("pairs", "seconds", "settled"), [(12, 3.0, False), (12, 11.0, True), (60, 9.0, True)]
)
def test_an_open_test_gets_more_pairs_while_they_are_cheap(pairs, seconds, settled):
    ratios = [0.9, 1.2] * (pairs // 2)
    assert side_by_side.is_settled(ratios, None, 12, seconds=seconds) is settled


@pytest.mark.parametrize(
    ("ratio", "shown"), [(1.05, "+5.0%"), (0.5, "-50%"), (1 / 460, "-99.78%"), (460, "460×")]
)
def test_a_change_keeps_its_digits(ratio, shown):
    assert units.percent_change(ratio) == shown


def test_a_change_that_is_certain_is_not_worded_as_the_same():
    small, none = (side_by_side.verdict([ratio] * 6, None, 1) for ratio in (1.02, 1.001))
    assert (small.outcome, none.outcome) == ("same", "same")
    assert (text.word(small), text.word(none)) == ("within limit", "same")
    assert "1 within limit, 1 same" in text.markdown({"a": small, "b": none}, "", None)


def stored_figure(seconds, threads=1, offered=1, timer="clock", outputs="fp32[4]", **identity):
    measurement = Measurement([seconds] * 2, 1, 1, True, 0, False, "time")
    conditions = Conditions("", threads, timer, "")
    timing = Timing(Estimate(*[seconds] * 3), 1, [measurement], conditions, *[None] * 5, {})
    described = Identity("", "", "", "", {}, {"output": outputs}, **identity)
    return BenchmarkTime.of(Result(described, {}, None, timing, offered_threads=offered))


@pytest.mark.parametrize(
    ("before", "after", "outcome", "note"),
    [
        ({}, {"threads": 2}, "slower", "threads changed from 1 to 2"),
        ({}, {"timer": "events"}, "slower", "timer changed from clock to events"),
        ({}, {"outputs": "fp64[4]"}, "slower", "outputs changed"),
        ({}, {"threads": 2, "offered": 2}, "not comparable", "threads changed"),
        ({"arguments": {"n": "1"}}, {"arguments": {"n": "3"}}, "new", "from (1) to (3)"),
        ({"arguments": None}, {"arguments": {"n": "3"}}, "slower", ""),
    ],
)
def test_what_the_code_chooses_is_compared_and_what_the_test_does_is_not(
    before, after, outcome, note
):
    found = stored.verdict(
        stored_figure(1, **before), [stored_figure(3, **after)], 0.1, Limits(), 1
    )
    assert found.outcome == outcome
    assert note in found.reason


def test_the_detectable_change_is_where_the_verdict_turns():
    ratios = [0.98, 1.0, 1.02, 1.0]
    detectable = side_by_side.verdict(ratios, None, 8).detectable
    for margin, slower in ((1.002, True), (0.998, False)):
        shifted = [ratio * (1 + detectable) * margin for ratio in ratios]
        assert side_by_side.verdict(shifted, None, 8).regressed is slower


def test_turns_cancel_drift_and_drop_what_was_disturbed():
    clock, rng = [0], random.Random(0)

    def side(cost):
        def turn():
            clock[0] += 1
            wait = rng.random() < 0.4
            return [(cost * (1 + clock[0] / 200) * (3 if wait else 1), 0.66 * wait)]

        return turn

    assert ratio_in_process(side(0.0011), side(0.001), rng) == pytest.approx(1.1, rel=0.006)


def test_turns_see_a_call_that_is_slow_once_in_a_while():
    spiky, steady = [(0.002, 0.0)] * 4 + [(0.05, 0.0)], [(0.002, 0.0)] * 5
    assert ratio_in_process(lambda: spiky, lambda: steady, random.Random(0)) == pytest.approx(5.8)


def history(*seconds, hardware="one"):
    return [Run("", {"t": BenchmarkTime(s, hardware)}, Source(None, False), None) for s in seconds]


def test_drift_is_cautious_until_learned_and_ignores_real_steps_and_other_hardware():
    figure = BenchmarkTime(1.0, "one")
    unknown = stored.drift("t", figure, [])
    assert stored.drift("t", figure, history(*[1.0, 1.01] * 10, hardware="other")) == unknown
    assert stored.drift("t", figure, history(*[1.0, 1.01] * 10, *[3.0, 3.01] * 3)) < 0.6 * unknown
    assert stored.drift("t", figure, history(*[1.0, 1.4] * 10)) > 2 * unknown


def test_a_history_of_large_changes_does_not_excuse_the_next_one():
    old = BenchmarkTime(1.0, "one")
    drift = stored.drift("t", old, history(*[1.0, 8.0] * 3))
    found = stored.verdict(old, [BenchmarkTime(6.7, "one")], drift, Limits(), 2)
    assert found.outcome == "slower"
    assert found.limit == pytest.approx(2, abs=0.011)


@pytest.mark.parametrize(
    ("seconds", "limit", "outcome"),
    [
        ([1.05], None, "same"),
        ([1.05], 0.05, "inconclusive"),
        ([1.3], None, "inconclusive"),
        ([2.0, 2.1, 1.9], None, "slower"),
        ([2.0, 1.0], None, "same"),
        ([0.4], None, "faster"),
    ],
)
def test_stored_numbers(seconds, limit, outcome):
    new = [BenchmarkTime(s, "one") for s in seconds]
    verdict = stored.verdict(BenchmarkTime(1.0, "one"), new, 0.1, Limits(limit), 8)
    assert verdict.outcome == outcome
    assert verdict.stale is (outcome == "faster")


def test_a_gate_that_compared_or_decided_nothing_objects():
    assert "compared nothing" in gate_objection({})
    assert "missing or new" in gate_objection({"a": Verdict("new"), "b": Verdict("missing")})
    assert "decided nothing" in gate_objection({"a": Verdict("inconclusive", detectable=0.3)})
    assert gate_objection({"a": Verdict("new"), "b": Verdict("same")}) is None


def test_limits_are_percentages_or_fractions():
    assert [fraction(x) for x in ("5%", 0.05, " 150% ")] == [0.05, 0.05, 1.5]
    for ambiguous in (5, "five", "0%", "nan"):
        with pytest.raises(ValueError, match="such as 5%"):
            fraction(ambiguous)


def test_a_slow_spell_while_saving_does_not_hide_a_slowdown():
    def figure(*seconds):
        measurements = [Measurement([s, s], 1, 1, True, 0, False, "time") for s in seconds]
        median = Estimate(*[statistics.median(seconds)] * 3)
        timing = Timing(median, 1, measurements, Conditions("", 1, "", ""), *[None] * 5, {})
        return BenchmarkTime.of(Result(Identity("", "", "", "", {}, {}), {}, None, timing))

    baseline = figure(1.8, 1.0, 1.8)
    assert stored.verdict(baseline, [figure(2.0)], 0.1, Limits(), 8).outcome == "slower"
    assert stored.verdict(baseline, [figure(1.8), figure(1.0)], 0.1, Limits(), 8).outcome == "same"
