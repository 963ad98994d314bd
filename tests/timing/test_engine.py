import gc
import itertools
import random
import statistics
from contextlib import contextmanager, nullcontext

import pytest

from pytest_dlbench.results import estimates
from pytest_dlbench.settings import TimingSettings
from pytest_dlbench.timing import (
    KnownBehaviour,
    disturbance,
    retention,
    spikes_are_notable,
    stalls,
    value_cache,
)
from pytest_dlbench.timing.engine import Engine, Workload, undisturbed_interpreter
from pytest_dlbench.workers.scheduler import ratio_in_process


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

    def engine(self, watched=True, idle=None, **settings):
        def watch():
            return self if watched else None

        hooks = {"clock": lambda: self.now, "watch": watch, "idle": idle}
        return Engine(self, TimingSettings(**settings), **hooks)

    def measure(self, *workloads, **options):
        return self.engine(**options).measure(workloads)

    def away(self):
        return nullcontext()

    def idle(self, seconds):
        self.now += seconds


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
    assert disturbance.new_wait_meter() is None


def stalling(seconds, every):
    """A stall that adds 40% to the mean."""
    return lambda call: seconds * (1 + 0.4 * every * (call % every == 7))


@pytest.mark.parametrize("every", [10, 23, 50])
@pytest.mark.parametrize("seconds", [2e-5, 1.5e-4, 1e-3, 4e-2])
@pytest.mark.parametrize("max_calls", [4, 1000])
def test_a_stall_is_named_and_is_in_the_median(seconds, every, max_calls):
    machine = Machine(overhead=1e-8)
    workload = machine.workload(stalling(seconds, every), max_calls=max_calls)
    [measurement] = machine.measure(workload, idle=machine.idle)
    assert median(measurement) == pytest.approx(1.4 * seconds, rel=0.002)
    assert (measurement.stall.every, measurement.stall.regular) == (every, True)
    assert measurement.stall.share == pytest.approx(0.4, rel=0.002)


def test_a_stall_with_no_fixed_period_is_in_the_median_too():
    machine, rng = Machine(), random.Random(1)
    workload = machine.workload(lambda _: 1e-3 + 8e-3 * (rng.random() < 1 / 20))
    [measurement] = machine.measure(workload, idle=machine.idle)
    assert not measurement.stall.regular
    assert median(measurement) == pytest.approx(1.4e-3, rel=0.1)


def test_single_calls_stay_single_and_their_stall_is_recorded():
    machine = Machine()
    workload = machine.workload(stalling(1e-3, 10), singly=True)
    [measurement] = machine.measure(workload, idle=machine.idle)
    assert (measurement.calls_per_sample, measurement.stall.every) == (1, 10)


def test_the_search_does_not_take_its_own_pauses_for_a_stall(monkeypatch):
    machine, look, cooled = Machine(), stalls._delays, [True]
    monkeypatch.setattr(stalls, "_delays", lambda taken: cooled.append(True) or look(taken))
    workload = machine.workload(lambda call: 5e-5 if cooled and cooled.pop() else 1e-5)

    def call():
        with workload.batch(1) as run, undisturbed_interpreter():
            return machine(run), 0.0

    assert stalls.search(call, lambda: (1e-5, 0.0), 1e-5)[0] is None


def test_waits_for_a_core_are_no_stall():
    machine = Machine(contended=True)

    def cost(call):
        wait = 0.04 * (call % 10 == 0)
        machine.wait += wait
        return 0.01 + wait

    [measurement] = machine.measure(machine.workload(cost), idle=machine.idle)
    assert measurement.stall is None
    assert median(measurement) == pytest.approx(0.01, rel=0.001)


def test_threads_that_hold_each_other_up_on_a_crowded_machine_are_no_stall():
    machine, rng = Machine(contended=True), random.Random(0)

    def cost(_):
        delay = 0.015 * (rng.random() < 0.1)
        machine.wait += delay * 0.7
        return 1e-3 + delay

    [measurement] = machine.measure(machine.workload(cost), idle=machine.idle)
    assert measurement.stall is None


@pytest.mark.parametrize("rate", [0.02, 0.1, 0.3])
def test_short_delays_at_random_are_no_stall(rate):
    for seed in range(20):
        machine, rng = Machine(), random.Random(seed)
        workload = machine.workload(lambda _, rng=rng: 1e-4 + 6e-4 * (rng.random() < rate))
        [measurement] = machine.measure(workload, idle=machine.idle, max_time=0.02)
        assert measurement.stall is None


def test_hiccups_that_hold_up_any_code_are_no_stall():
    machine, cost, steps = Machine(), stalling(1e-3, 10), itertools.count()
    workload = machine.workload(lambda _: cost(next(steps)))
    [measurement] = machine.measure(workload, idle=lambda _: machine.idle(cost(next(steps))))
    assert measurement.stall is None


@pytest.mark.parametrize(("seconds", "period"), [(1e-2, 50), (3.0, 1), (1e-5, 200)])
def test_a_measurement_says_how_many_calls_it_saw_in_a_row(seconds, period):
    machine = Machine(overhead=0)
    [measurement] = machine.measure(machine.workload(lambda _: seconds), idle=machine.idle)
    assert measurement.longest_period == pytest.approx(period, rel=0.01)
    sampled = len(measurement.samples) * measurement.calls_per_sample
    assert measurement.calls_in_a_row == max(sampled, 50 if seconds < 0.1 else 0)


def blocks_of(cost):
    """What a worker sends in its turns."""
    machine, blocks = Machine(), []

    def next_turn(block):
        blocks.append(block)
        return len(blocks) <= 24

    engine = machine.engine(idle=machine.idle, max_time=0.4)
    measurement = engine.take_turns(machine.workload(cost), next_turn)
    assert measurement.calls_in_a_row >= 50
    return iter(blocks[1:]).__next__


@pytest.mark.parametrize("every", [10, 50])
@pytest.mark.parametrize("seconds", [5e-5, 3e-3, 5e-2])
def test_in_turns_a_new_stall_counts_and_a_shared_one_cancels(seconds, every):
    cost, rng = stalling(seconds, every), random.Random(0)
    new = ratio_in_process(blocks_of(cost), blocks_of(lambda _: seconds), rng)
    shared = ratio_in_process(blocks_of(cost), blocks_of(lambda call: cost(call + 3)), rng)
    assert (new, shared) == pytest.approx((1.4, 1.0), rel=0.005)


def test_one_spike_or_spikes_among_waits_do_not_make_a_pair_wild():
    steady, rng = [(0.001, 0.0)] * 3, random.Random(0)
    once = itertools.chain([[(0.002, 0.0), (0.002, 0.0), (0.9, 0.0)]], [[(0.002, 0.0)] * 3] * 30)
    assert ratio_in_process(once.__next__, lambda: steady, rng) == pytest.approx(2)
    crowded = [(0.002, 0.3), (0.002, 0.3), (0.1, 0.5)]
    assert ratio_in_process(lambda: crowded, lambda: steady, rng) == pytest.approx(2)


def rise(machine, cost):
    engine, workload = machine.engine(idle=machine.idle), machine.workload(cost)
    engine.measure([workload])
    return engine.rise_with_use(workload)


@pytest.mark.parametrize("calls_to_double", [100, 3000])
def test_a_time_that_rises_with_use_is_told(calls_to_double):
    rng = random.Random(0)
    found = rise(Machine(), lambda call: 1e-3 * (1 + call / calls_to_double) * rng.gauss(1, 0.01))
    assert found > 1.3


@pytest.mark.parametrize(
    "drift",
    [
        lambda now: 1 + now / 2,
        lambda now: 1 + (now > 0.3) + (now > 0.6),
        lambda now: 2 ** (now % 2),
    ],
    ids=["ramp", "steps", "sawtooth"],
)
def test_a_time_that_rises_with_the_clock_is_the_machines(drift):
    machine = Machine()
    assert rise(machine, lambda _: 1e-3 * drift(machine.now)) is None


def test_a_machine_that_wanders_is_never_taken_for_growth():
    for seed in range(60):
        rng = random.Random(seed)
        walk = itertools.accumulate(rng.gauss(0, 0.02) for _ in itertools.count())
        speeds, machine = list(itertools.islice(walk, 6000)), Machine()
        assert rise(machine, lambda _, m=machine, s=speeds: 4e-3 * 2 ** s[int(m.now * 200)]) is None


@pytest.mark.parametrize(
    ("hit", "miss", "size", "cached"),
    [
        (1e-5, 5e-3, 32, True),
        (1e-3, 1.5e-3, 10**6, True),
        (2e-6, 1e-4, 10**7, True),
        (1e-3, 1.15e-3, 32, False),
        (1e-4, 2e-4, 10**7, False),
    ],
    ids=["whole", "partial", "of a copy", "depends on values", "cold data"],
)
def test_a_cache_is_told_from_cold_data_and_from_noise(hit, miss, size, cached):
    machine = Machine()
    seen = machine.workload(lambda call: hit + 0.004 * (call == 1))
    unseen = machine.workload(lambda call: miss + 0.004 * (call < 2))
    assert value_cache.is_quicker_when_seen(seen, unseen, machine, size) is cached


@pytest.mark.parametrize(
    ("hit", "cached"), [(17e-6, False), (3e-6, True)], ids=["unique", "its result remembered"]
)
def test_a_cache_is_told_from_branches_that_the_processor_has_learned(hit, cached):
    machine = Machine(overhead=0)
    seen, unseen = machine.workload(lambda _: hit), machine.workload(lambda _: 76e-6)
    assert value_cache.is_quicker_when_seen(seen, unseen, machine, 16_384, 2048) is cached


def test_clearing_a_long_call_of_caching_takes_three_calls():
    machine = Machine(overhead=0)
    workload = machine.workload(lambda _: 1.0)
    assert not value_cache.is_quicker_when_seen(workload, workload, machine, 10**9)
    assert machine.now == 3


@pytest.mark.parametrize(
    ("held", "kept"),
    [
        (lambda calls: 4000 * calls, 4000),
        (lambda calls: 400_000 * (calls // 10), 40_000),
        (lambda calls: 40_000 * min(calls, 512), 0),
        (lambda calls: 40_000 * (calls % 300), 0),
        (lambda calls: 32 * calls, 0),
    ],
    ids=["leak", "every tenth call", "bounded cache", "flushed buffer", "log"],
)
def test_only_memory_that_goes_on_growing_is_retained(held, kept):
    calls = []

    def gauge(run):
        before = held(len(calls))
        run()
        return held(len(calls)) - before

    assert (
        retention.retained_per_call(lambda: calls.extend(range(50)), 50, gauge, lambda: 0.0) == kept
    )


def test_any_number_of_rivals_are_sampled_in_the_same_rounds():
    machine, costs = Machine(), [0.002, 0.003, 0.005, 0.008, 0.013]
    found = machine.measure(*(machine.workload(lambda _, cost=cost: cost) for cost in costs))
    assert list(map(median, found)) == pytest.approx(costs, rel=0.001)
    assert len({len(measurement.samples) for measurement in found}) == 1


def in_turns(cost, turn, known=None):
    """A worker's measurement, and the blocks of its six turns."""
    machine, blocks = Machine(), []

    def next_turn(block):
        blocks.append(block)
        return len(blocks) <= 6

    settings = vars(TimingSettings().in_turns(turn))
    engine = machine.engine(idle=machine.idle, **settings)
    return engine.take_turns(machine.workload(cost), next_turn, known), blocks[1:]


def test_a_short_process_warms_up_for_as_many_calls_as_the_first_needed():
    def cost(call):
        return 3e-4 if call < 100 else 1e-4

    first, _ = in_turns(cost, 0.008)
    assert 90 <= first.cold_calls <= 110
    told, _ = in_turns(cost, 0.002, KnownBehaviour(1e-4, first.cold_calls, None, None))
    untold, _ = in_turns(cost, 0.002, KnownBehaviour(1e-4, 0, None, None))
    assert statistics.median(told.samples) == pytest.approx(1e-4, rel=0.01)
    assert statistics.median(untold.samples) == pytest.approx(3e-4, rel=0.01)
    assert untold.warmup_calls < 20


def test_a_short_process_spans_the_stall_that_the_first_found():
    cost = stalling(1e-4, 50)
    first, _ = in_turns(cost, 0.008)
    later, _ = in_turns(cost, 0.002, KnownBehaviour(1e-4, 0, first.stall, None))
    assert statistics.median(later.samples) == pytest.approx(1.4e-4, rel=0.01)
    assert not spikes_are_notable([first.spikes])


def test_a_stall_too_rare_for_the_search_shows_as_spikes_in_the_first_pair():
    first, _ = in_turns(lambda call: 8e-5 + 0.04 * (call % 500 == 499), 0.006)
    steady, _ = in_turns(lambda _: 8e-5, 0.006)
    assert first.stall is None
    assert spikes_are_notable([first.spikes])
    assert spikes_are_notable([first.spikes, first.spikes, steady.spikes])
    assert not spikes_are_notable([steady.spikes])


def test_one_hiccup_is_looked_into_once():
    first, _ = in_turns(lambda call: 8e-5 + 0.04 * (call == 300), 0.006)
    steady, _ = in_turns(lambda _: 8e-5, 0.008)
    assert spikes_are_notable([first.spikes])
    assert not spikes_are_notable([first.spikes, steady.spikes])


@pytest.mark.parametrize(("seconds", "calls"), [(0.003, 2), (0.01, 1)])
def test_the_call_that_wakes_a_worker_counts_only_if_it_is_long(seconds, calls):
    made = []
    later, _ = in_turns(
        lambda call: made.append(call) or seconds, 0.002, KnownBehaviour(seconds, 0, None, None)
    )
    assert (len(later.samples), len(made) - later.warmup_calls) == (6, 6 * calls)


def test_a_time_does_not_depend_on_what_a_rival_left_in_the_cache():
    machine, last = Machine(), [None]

    def cost(name):
        is_cold, last[0] = last[0] != name, name
        return 0.005 if is_cold else 0.004

    found = machine.measure(*(machine.workload(lambda _, n=name: cost(n)) for name in "abcd"))
    assert list(map(median, found)) == pytest.approx([0.004] * 4, rel=0.001)
