from types import SimpleNamespace

from pytest_dlbench.workers import cores
from tests.workers.fakes import Clock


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
