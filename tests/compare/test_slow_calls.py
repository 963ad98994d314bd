from types import SimpleNamespace

import pytest

from pytest_dlbench.compare.causes import slow_calls
from pytest_dlbench.compare.gate_methods import Evidence
from pytest_dlbench.results.records import Estimate, Spikes, Stall, Verdict

STALL = Stall(50, 0.05, 1.0, regular=True)


@pytest.fixture
def explain(monkeypatch):
    monkeypatch.setattr(slow_calls.BenchmarkTime, "of", lambda result: result)

    def side(ms, stall=None, spikes=None):
        measurement = SimpleNamespace(stall=stall, spikes=spikes)
        timing = SimpleNamespace(measurements=[measurement])
        return [SimpleNamespace(seconds=ms / 1000, timing=timing)] * 3

    def twice_the_time(old, new):
        verdict = Verdict("slower", ratio=Estimate(2.0, 1.9, 2.1))
        found = slow_calls.before_profiling(verdict, Evidence("test", side(*new), side(*old)))
        causes = [(cause.text, round(1000 * cause.seconds, 6)) for cause in found.causes]
        return round(1000 * found.old_seconds, 6), round(1000 * found.new_seconds, 6), causes

    return twice_the_time


def test_a_new_stall_is_a_cause_and_a_shared_one_is_not(explain):
    assert explain([1], [2, STALL]) == (1, 2, [("One call in 50 stalls for 50 ms.", 1)])
    assert explain([2, STALL], [4, STALL]) == (2, 4, [])


def test_with_rare_slow_calls_the_times_are_means(explain):
    text = "A few calls take far longer than the rest, by up to 500.0 ms."
    assert explain([1], [1, None, Spikes(1.0, 1.0, 0.5)]) == (1, 2, [(text, 1)])
    assert explain([1], [2, None, Spikes(1.0, 0.01, 0.01)]) == (1, 2, [])
