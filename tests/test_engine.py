import gc
import itertools
import random
from contextlib import contextmanager

import pytest

from pytest_dlbench.settings import TimingSettings
from pytest_dlbench.timing import disturbance, estimates
from pytest_dlbench.timing.engine import Engine, Workload


class Machine:
    """A fake clock, timer and scheduler."""

    name = "fake"

    def __init__(self, overhead=1e-7, contended=False):
        self.now, self.overhead, self.wait, self._contended = 0.0, overhead, 0.0, contended

    def __call__(self, run):
        start = self.now
        run()
        self.now += self.overhead
        return self.now - start

    def waited(self):
        waited, self.wait = self.wait, 0.0
        return waited

    def contended(self):
        return self._contended

    def workload(self, cost, setup=0.0, **options):
        """`cost` takes the number of the call."""
        numbers = itertools.count()

        @contextmanager
        def batch(calls):
            def run():
                assert not gc.isenabled()
                for _ in range(calls):
                    seconds = cost(next(numbers))
                    self.now += seconds

            self.now += setup * calls
            yield run

        return Workload(batch, **options)

    def measure(self, *workloads, watched=True, **settings):
        def watch():
            return self if watched else None

        engine = Engine(self, TimingSettings(**settings), clock=lambda: self.now, watch=watch)
        return engine.measure(workloads)


def median(measurement):
    return estimates.median(measurement.samples).value


@pytest.mark.parametrize("overhead", [1e-7, 1e-4])
def test_short_calls_are_batched_until_the_timer_costs_next_to_nothing(overhead):
    machine = Machine(overhead)
    [measurement] = machine.measure(machine.workload(lambda _: 5e-6))
    assert median(measurement) == pytest.approx(5e-6, rel=0.01)
    assert measurement.stopped_by == "precision"
    assert gc.isenabled()


def test_setting_a_batch_up_is_not_timed_and_its_size_is_respected():
    machine = Machine()
    [measurement] = machine.measure(machine.workload(lambda _: 1e-4, setup=1e-3, max_calls=4))
    assert measurement.calls_per_sample == 4
    assert median(measurement) == pytest.approx(1e-4, rel=0.01)


@pytest.mark.parametrize(
    "cost",
    [
        lambda call: 1e-3 * (1 + 4 * 0.98**call),
        lambda call: 5e-3 if call < 10 else 1e-3,
        lambda call: 5e-3 if call < 45 else 1e-3,
    ],
    ids=["gradual", "short plateau", "plateau that outlasts the warm-up"],
)
def test_a_slow_start_stays_out_of_the_samples(cost):
    machine = Machine()
    [measurement] = machine.measure(machine.workload(cost))
    assert max(measurement.samples) < 1.15e-3
    assert median(measurement) == pytest.approx(1e-3, rel=0.03)
    assert measurement.steady


def test_batches_grow_if_the_whole_warm_up_was_slow():
    machine = Machine(overhead=2e-6)
    [measurement] = machine.measure(machine.workload(lambda call: 8e-3 if call < 15 else 5e-6))
    assert median(measurement) == pytest.approx(5e-6, rel=0.01)


def test_a_call_that_keeps_slowing_is_not_called_steady():
    machine = Machine()
    [measurement] = machine.measure(machine.workload(lambda call: 1e-3 * (1 + call / 200)))
    assert not measurement.steady


def test_noise_ends_on_the_time_budget():
    machine, rng = Machine(), random.Random(0)
    [measurement] = machine.measure(machine.workload(lambda _: rng.uniform(0.005, 0.015)))
    assert measurement.stopped_by == "time"
    assert 1.0 <= sum(measurement.samples) < 1.05


def test_a_call_longer_than_the_budget_still_gets_the_least_samples():
    machine = Machine()
    [measurement] = machine.measure(machine.workload(lambda _: 3.0), watched=False)
    assert (len(measurement.samples), measurement.warmup_calls) == (5, 1)
    assert measurement.disturbed is None


def held_up(machine, when):
    def cost(call):
        wait = 0.01 * when(call)
        machine.wait += wait
        return 0.01 + wait

    return machine.workload(cost)


def test_samples_that_others_held_up_are_dropped_even_if_they_are_most():
    machine = Machine(contended=True)
    [measurement] = machine.measure(held_up(machine, lambda call: call % 5 > 0))
    assert max(measurement.samples) == pytest.approx(0.01, rel=0.001)
    assert measurement.dropped > len(measurement.samples)
    assert measurement.disturbed is False


@pytest.mark.parametrize("contended", [False, True])
def test_waiting_in_every_sample_is_cost_unless_others_are_competing(contended):
    machine = Machine(contended=contended)
    [measurement] = machine.measure(held_up(machine, lambda _: 1))
    assert median(measurement) == pytest.approx(0.02, rel=0.001)
    assert measurement.disturbed is contended
    assert (measurement.dropped > 0) is contended


def test_rivals_take_turns_so_that_drift_cancels():
    machine = Machine()
    pair = [
        machine.workload(lambda _, c=cost: c * (1 + machine.now / 4)) for cost in (0.003, 0.006)
    ]
    ours, theirs = machine.measure(*pair)
    ratios = [slow / fast for fast, slow in zip(ours.samples, theirs.samples, strict=True)]
    assert estimates.median(ratios).value == pytest.approx(2, rel=0.005)


@pytest.mark.parametrize("memory", [0.0, 0.8], ids=["independent", "correlated"])
def test_the_interval_covers_the_true_median(memory):
    rng, covered = random.Random(0), 0
    for _ in range(200):
        noise = itertools.accumulate(
            (rng.gauss(0, 0.05) for _ in range(200)), lambda last, new: memory * last + new
        )
        estimate = estimates.median([1 + x for x in noise])
        covered += estimate.low <= 1 <= estimate.high
    assert covered >= 180


def test_there_is_no_watch_where_the_system_has_no_schedstat(monkeypatch, tmp_path):
    monkeypatch.setattr(disturbance, "_TASKS", str(tmp_path))
    assert disturbance.watch() is None
