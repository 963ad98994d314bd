import os
import sys
import threading
from types import SimpleNamespace

import pytest

from pytest_dlbench.workers import cores
from tests.workers.fakes import Clock


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux says where threads may run")
def test_other_threads_are_moved_off_the_core_and_all_keep_their_own_cores(monkeypatch):
    allowed, moves = {}, []

    def set_cores(thread, chosen):
        allowed[thread] = chosen
        moves.append((thread, chosen))

    monkeypatch.setattr(os, "listdir", lambda _: [str(threading.get_native_id()), "1", "2"])
    monkeypatch.setattr(os, "sched_getaffinity", lambda thread: allowed[thread])
    monkeypatch.setattr(os, "sched_setaffinity", set_cores)
    before = {0: {0, 1, 2}, 1: {0, 1, 2}, 2: {1, 2}}
    allowed |= before
    cores.move_to(1)
    assert moves[::2] == [(1, {0, 2}), (2, {2}), (0, {1})]
    assert allowed == before


def test_other_jobs_count_once_they_have_kept_a_quarter_of_a_core_busy(monkeypatch):
    clock, used = Clock(), [0.0]
    monkeypatch.setattr(cores, "time", SimpleNamespace(monotonic=clock))
    monkeypatch.setattr(cores, "_used_by_others", lambda: used[0])
    jobs, answers = cores.OtherJobs(), []
    for seconds, share in [(0.01, 1), (10, 0.05), (1, 0.5), (10, 0)]:
        clock.now += seconds
        used[0] += share * seconds
        answers.append(jobs.have_been_busy())
    assert answers == [False, False, True, True]
