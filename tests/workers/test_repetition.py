"""Which tests a pair of workers runs, and for how long. The workers and the clock are fakes."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from pytest_dlbench.workers import repetition
from pytest_dlbench.workers.revisions.sides import CodeVersion
from tests.workers.fakes import Clock


class Suite:
    """Each test needs `processes`. The first test of a process also pays for a shared `fixture`."""

    def __init__(self, monkeypatch, tests, processes, start, fixture=0.0):
        clock, self.workers, self.reached = Clock(), [], []
        monkeypatch.setattr(repetition, "time", SimpleNamespace(monotonic=clock))

        def start_workers(_, begun):
            clock.now += start
            self.workers.append([])
            return start

        def add_process(_, state):
            clock.now += 0.1 + (0 if self.workers[-1] else fixture)
            self.workers[-1].append(state.nodeid)
            state.new.append(None)

        monkeypatch.setattr(repetition.Repeater, "_start_workers", start_workers)
        monkeypatch.setattr(repetition.Repeater, "_add_process", add_process)
        today = CodeVersion("today", Path())
        repeater = repetition.Repeater(None, today, None, print, SimpleNamespace(), None, None)
        ids = [f"test_{number}" for number in range(tests)]
        for _ in repeater.run(ids, lambda state: len(state.new) == processes):
            self.reached.append(clock.now)
        assert sorted(one for worker in self.workers for one in worker) == sorted(ids * processes)
        assert all(len(set(worker)) == len(worker) for worker in self.workers)


def test_the_first_verdict_of_a_long_suite_does_not_wait_for_the_last(monkeypatch):
    suite = Suite(monkeypatch, tests=200, processes=4, start=0.2)
    assert suite.reached[0] < 0.1 * suite.reached[-1]


@pytest.mark.parametrize(("start", "fixture"), [(0.2, 0), (3, 0), (0.2, 30)])
def test_setting_workers_up_again_and_again_stays_a_small_part(monkeypatch, start, fixture):
    suite = Suite(monkeypatch, tests=200, processes=4, start=start, fixture=fixture)
    all_at_once = 4 * (start + fixture + 200 * 0.1)
    assert suite.reached[-1] < 1.25 * all_at_once


def test_one_process_each_takes_one_worker(monkeypatch):
    assert len(Suite(monkeypatch, tests=200, processes=1, start=0.2).workers) == 1
