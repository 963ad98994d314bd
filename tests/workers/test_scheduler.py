"""Who samples when, and when it stops. Workers and the clock are fakes."""

import itertools
import random
from collections import Counter

import pytest

from pytest_dlbench.timing import paired_ratio
from pytest_dlbench.workers import scheduler
from pytest_dlbench.workers.messages import EndTurns, Ready, RunTest, Samples, TakeTurn
from pytest_dlbench.workers.processes import WorkerDied
from pytest_dlbench.workers.scheduler import (
    CONTEST,
    PAIR,
    REPETITION,
    UNPAIRED,
    AfterRounds,
    Participant,
    Schedule,
    Scheduler,
)
from tests.workers.fakes import Clock, FakeWorker, finished


class Run:
    """One schedule, run on a fake worker for each dict of options."""

    def __init__(self, schedule, *options, seed=0):
        self.clock, self.log = Clock(), []
        self.workers = [FakeWorker(n, self.clock, self.log, **o) for n, o in enumerate(options)]
        self.participants = [Participant(w, RunTest("test"), schedule) for w in self.workers]
        self.scheduler = Scheduler(random.Random(seed), self.clock)
        self.turns = self.scheduler.run(self.participants, schedule)
        self.rounds = len(self.turns.rounds)


def noisy(seconds, spread=0.3):
    rng = random.Random(1)
    return lambda _: seconds * rng.uniform(1 - spread, 1 + spread)


@pytest.mark.parametrize("count", [1, 2, 5])
def test_each_participant_has_one_turn_in_every_round(count):
    run = Run(Schedule(0.01, (AfterRounds(7),)), *[{}] * count)
    orders = [run.log[start : start + count] for start in range(0, len(run.log), count)]
    assert [sorted(order) for order in orders] == [list(range(count))] * 7
    assert all(set(one) == set(run.participants) for one in run.turns.rounds)


@pytest.mark.parametrize("count", [2, 3])
def test_every_order_is_as_likely_whatever_the_last_one_was(count):
    run = Run(Schedule(0.01, (AfterRounds(7200),)), *[{}] * count)
    orders = [tuple(run.log[start : start + count]) for start in range(0, len(run.log), count)]
    seen = Counter(itertools.pairwise(orders))
    possible = len(list(itertools.permutations(range(count)))) ** 2
    assert list(seen.values()) == pytest.approx([7200 / possible] * possible, rel=0.25)


@pytest.mark.parametrize(("schedule", "seconds"), [(PAIR, 0.008), (CONTEST, 0.04)])
def test_a_worker_is_told_the_length_of_its_turns(schedule, seconds):
    run = Run(schedule, {}, {})
    assert [worker.received[0].turn_seconds for worker in run.workers] == [seconds] * 2


def test_in_repetition_the_one_participant_measures_without_a_pause():
    run = Run(REPETITION, {})
    assert (run.rounds, run.workers[0].received) == (0, [RunTest("test", turn_seconds=None)])
    assert run.participants[0].finished().outcome == "passed"


def test_a_side_with_no_baseline_takes_ten_turns():
    assert Run(UNPAIRED, {}).rounds == 10


def test_a_steady_pair_stops_once_it_is_precise():
    run = Run(PAIR, {"seconds": 0.002}, {"seconds": 0.001})
    assert run.rounds == 10
    assert paired_ratio(*map(run.turns.blocks, run.participants)) == pytest.approx(2)


def test_a_noisy_pair_stops_after_24_rounds():
    assert Run(PAIR, {"seconds": noisy(0.001)}, {}).rounds == 24


@pytest.mark.parametrize(("seconds", "rounds"), [(10.0, 3), (0.07, 5)])
def test_a_pair_of_long_calls_stops_after_two_seconds_of_samples(seconds, rounds):
    assert Run(PAIR, {"seconds": seconds}, {"seconds": seconds}).rounds == rounds


@pytest.mark.parametrize(("turn_takes", "rounds"), [(10.0, 3), (0.3, 7)])
def test_a_pair_of_long_turns_stops_after_four_seconds_on_the_clock(turn_takes, rounds):
    assert Run(PAIR, {"turn_takes": turn_takes}, {"turn_takes": turn_takes}).rounds == rounds


@pytest.mark.parametrize(("seconds", "rounds"), [(0.001, 16), (0.4, 8), (10.0, 6)])
def test_a_contest_stops_after_16_rounds_or_three_seconds_of_calls_each(seconds, rounds):
    assert Run(CONTEST, *[{"seconds": seconds}] * 3).rounds == rounds


def test_in_a_pair_a_turn_starts_on_the_core_where_the_last_ended():
    run = Run(PAIR, {"core": 0}, {"core": 1})
    told = [iter(worker.turns) for worker in run.workers]
    assert [next(told[name]).core for name in run.log] == [None, *run.log[:-1]]


def test_contenders_stay_on_their_own_cores():
    run = Run(CONTEST, {"core": 0}, {"core": 1})
    assert {turn.core for worker in run.workers for turn in worker.turns} == {None}


CRASH = WorkerDied("its process was killed by SIGSEGV.")
HANG = WorkerDied("its process gave no answer in 5 s (--dl-timeout).")
WAYS_TO_LEAVE = pytest.mark.parametrize(
    "answer", [CRASH, HANG, finished("failed"), Ready()], ids=["dies", "hangs", "fails", "reruns"]
)


@WAYS_TO_LEAVE
@pytest.mark.parametrize("seed", range(4))
def test_a_pair_ends_at_once_when_a_side_leaves_in_its_turn(answer, seed):
    run = Run(PAIR, {"at_turn": {4: answer}}, {}, seed=seed)
    assert (run.rounds, run.turns.left, run.log[-1]) == (3, [run.participants[0]], 0)
    assert run.participants[0].is_waiting == isinstance(answer, Ready)
    assert run.participants[1].is_waiting


@WAYS_TO_LEAVE
def test_a_contest_goes_on_without_a_contender_that_leaves(answer):
    run = Run(CONTEST, {}, {"at_turn": {4: answer}}, {})
    assert [len(worker.turns) for worker in run.workers] == [16, 4, 16]
    assert [len(one) for one in run.turns.rounds] == [3] * 3 + [2] * 13
    assert run.turns.left == [run.participants[1]]


def test_a_contest_ends_when_nobody_is_left():
    run = Run(CONTEST, {"at_turn": {1: CRASH}}, {"at_turn": {2: CRASH}})
    assert [len(worker.turns) for worker in run.workers] == [1, 2]


def test_a_death_is_kept_for_whoever_asks_how_the_test_finished():
    [participant] = Run(UNPAIRED, {"at_turn": {2: HANG}}).participants
    with pytest.raises(WorkerDied, match="no answer in 5 s"):
        participant.finished()


def test_a_test_that_ended_before_its_turns_is_given_none():
    clock, log = Clock(), []
    workers = [FakeWorker(name, clock, log) for name in "ab"]
    early = Participant(workers[0], RunTest("test"), REPETITION)
    waiting = Participant(workers[1], RunTest("test"), CONTEST)
    Scheduler(clock=clock).run([early, waiting], CONTEST)
    assert set(log) == {"b"}


def test_participants_wait_until_their_turns_are_ended():
    run = Run(PAIR, {}, {})
    assert all(isinstance(worker.received[-1], TakeTurn) for worker in run.workers)
    run.participants[0].end_turns()
    assert run.workers[0].received[-1] == EndTurns()
    assert [participant.is_waiting for participant in run.participants] == [False, True]


def test_two_functions_of_this_process_are_compared_as_a_pair_is():
    slow, quick = [(0.003, 0.0)] * 3, [(0.001, 0.0)] * 3
    assert scheduler.ratio_in_process(lambda: slow, lambda: quick) == pytest.approx(3)


def test_beside_another_job_a_pair_outlasts_its_burst_and_leaves_those_rounds_out():
    burst = dict.fromkeys(range(1, 25), Samples([(0.009, 0.8)] * 3))
    run = Run(scheduler.CROWDED_PAIR, {"seconds": 0.0011, "at_turn": burst}, {"seconds": 0.001})
    assert run.rounds == 24 + 7
    assert scheduler.ratio_of_pair(run.turns, scheduler.CROWDED_PAIR) == pytest.approx(1.1)


@pytest.mark.parametrize(("clean", "rounds"), [(3, 24 + 4), (4, 5), (6, 7)])
def test_a_pair_that_has_most_of_its_rounds_does_not_wait_out_a_burst(clean, rounds):
    burst = dict.fromkeys(range(clean + 1, 25), Samples([(0.009, 0.8)] * 3))
    run = Run(scheduler.CROWDED_PAIR, {"seconds": 0.0011, "at_turn": burst}, {"seconds": 0.001})
    assert run.rounds == rounds
    assert scheduler.ratio_of_pair(run.turns, scheduler.CROWDED_PAIR) == pytest.approx(1.1)
