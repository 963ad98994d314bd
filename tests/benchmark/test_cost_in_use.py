"""Caches, growing state, stalls and leaks, through the fixture and in verdicts."""

import time
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
import torch

from pytest_dlbench import Input, frameworks
from pytest_dlbench.benchmark.calls.call import Call
from pytest_dlbench.benchmark.memory_leaks import LeakSearch
from pytest_dlbench.benchmark.run import run as run_benchmark
from pytest_dlbench.benchmark.settings import BenchmarkSettings
from pytest_dlbench.benchmark.subjects.call import CallSubject
from pytest_dlbench.compare import memory, stored
from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.results import records
from pytest_dlbench.settings import Cell, Limits, TimingSettings
from pytest_dlbench.timing import allocator, growing_state
from pytest_dlbench.timing.engine import Workload

MISS = 0.003


def timing(fn, *args, framework="torch", phase="forward", precision="fp32", **options):
    cell, timing = Cell(framework, "cpu", precision, phase), TimingSettings(max_time=0.03)
    settings = BenchmarkSettings(frameworks.load(framework), cell, [phase], 0, timing)
    return run_benchmark(CallSubject(Call(fn, args, check=False, **options)), settings).timing


def remembering(key, last_only=False):
    """Sleeps for each tensor with a new key. It keeps the tensor, so no other gets its id."""
    memo = {}

    def fn(x):
        if key(x) not in memo:
            time.sleep(MISS)
            if last_only:
                memo.clear()
            memo[key(x)] = x
        return x * 2

    return fn


def contents(x):
    return x.detach().float().numpy().tobytes()


@pytest.mark.parametrize("last_only", [False, True])
@pytest.mark.parametrize(
    "key",
    [contents, lambda x: float(x.sum()), id, lambda x: (x.data_ptr(), x._version)],
    ids=["bytes", "sum", "identity", "version"],
)
def test_a_cache_of_values_is_timed_on_misses(key, last_only):
    found = timing(remembering(key, last_only), Input(4, 8))
    assert found.caches_values
    assert found.median.value >= MISS


@pytest.mark.parametrize(
    ("argument", "precision"),
    [
        (Input(8), "bf16"),
        (Input(8, low=1, high=2), "fp32"),
        (Input(2, 4, integers=100), "fp32"),
        (Input(200, integers=100), "fp32"),
        (Input(32, mask=True), "fp32"),
        (torch.ones(8), "fp32"),
        (torch.zeros(8), "fp32"),
        (torch.arange(40) * 7 % 40, "fp32"),
    ],
)
def test_every_kind_of_argument_gets_new_values(argument, precision):
    assert timing(remembering(contents), argument, precision=precision).median.value >= MISS


@pytest.mark.parametrize(
    ("argument", "precision"),
    [
        (Input(64, 32, integers=1000), "fp32"),
        (Input(64, 4, integers=1000), "fp32"),
        (Input(64, 64, mask=True), "fp32"),
        (Input(64, 16), "bf16"),
        (torch.randperm(64 * 32).reshape(64, 32), "fp32"),
    ],
)
def test_a_cache_of_rows_is_timed_with_every_row_new(argument, precision):
    memo, misses = set(), []

    def fn(rows, *others):
        new = {contents(row) for row in rows} - memo
        memo.update(new)
        misses.append(len(new))
        time.sleep(MISS * bool(new))
        return rows * 2

    beside = [Input(8)] if isinstance(argument, Input) else []
    assert timing(fn, argument, *beside, precision=precision).caches_values
    assert misses[-5:] == [64] * 5


def test_a_new_mask_keeps_the_count_of_each_row():
    cached, counts = remembering(contents), set()

    def fn(mask, x):
        counts.add(tuple(mask.sum(-1).tolist()))
        return cached(mask) * x

    assert timing(fn, Input(8, 40, mask=True), Input(40)).caches_values
    assert len(counts) == 1


def test_new_values_stay_in_their_range_and_offsets_stay_as_they_are():
    cached, offsets, seen = remembering(contents), torch.tensor([0, 3, 8]), []

    def fn(x, given):
        seen.append(bool(x.min() >= 2 and x.max() <= 3 and given.equal(offsets)))
        return cached(x)

    assert timing(fn, Input(8, low=2, high=3), offsets).caches_values
    assert all(seen)


@pytest.mark.parametrize("framework", ["tensorflow", "jax"])
@pytest.mark.parametrize("key", [id, lambda x: np.asarray(x).tobytes()], ids=["id", "bytes"])
def test_a_cache_is_found_where_tensors_are_immutable(framework, key):
    pytest.importorskip(framework)
    found = timing(remembering(key), Input(8), framework=framework)
    assert found.caches_values
    assert found.median.value >= MISS


def test_a_cache_in_a_backward_pass_a_training_step_or_a_rival_is_found():
    cached = remembering(contents)

    class Doubling(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, upstream: cached(upstream))

    assert timing(Doubling.apply, Input(8), phase="backward").median.value >= MISS
    layer = torch.nn.Linear(8, 4)
    step = timing(lambda x: layer(cached(x)), Input(2, 8, grad=False), phase="train")
    assert step.median.value >= MISS
    rival = timing(lambda x: x * 2, Input(8), rival=cached).rival
    assert rival.caches_values
    assert rival.median.value >= MISS


def test_a_cache_by_shape_keeps_its_hits():
    found = timing(remembering(lambda x: x.shape), Input(8))
    assert found.caches_values is False
    assert found.median.value < MISS / 3


def test_code_that_refuses_other_values_is_timed_and_the_result_says_so():
    def fn(x):
        assert x.sum() == 1, "not a distribution"
        return x.log()

    found = timing(fn, torch.full([4], 0.25))
    assert found.caches_values is None
    assert "not a distribution" in found.missing["caches_values"]


class Decoder(torch.nn.Module):
    def __init__(self, as_buffer):
        super().__init__()
        if as_buffer:
            self.register_buffer("keys", torch.zeros(1, 8))
        else:
            self.keys = torch.zeros(1, 8)

    def forward(self, x):
        self.keys = torch.cat([self.keys, x])
        return x + self.keys[-1]


PAST = {"layer": torch.zeros(1, 8)}


def with_global(x):
    PAST["layer"] = torch.cat([PAST["layer"], x])
    return x * 2


def with_closure():
    past = torch.zeros(1, 8)

    def fn(x):
        nonlocal past
        past = torch.cat([past, x])
        return x * 2

    return fn


@pytest.mark.parametrize(
    ("fn", "name"),
    [
        (Decoder(as_buffer=True), "buffer keys"),
        (Decoder(as_buffer=False), "self.keys"),
        (with_global, r"PAST\['layer'\]"),
        (with_closure(), "past"),
    ],
)
def test_a_tensor_that_grows_is_named_and_gets_no_time(fn, name):
    with pytest.raises(DlbenchError, match=rf"{name} grew from .* elements.\nPass that state as"):
        timing(fn, Input(1, 8))


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_a_list_of_keys_and_values_that_is_read_gets_no_time(phase, monkeypatch):
    monkeypatch.setattr(growing_state, "_MOST_ENTRIES", 100)
    past = []

    def fn(x):
        past.append((x.detach(), x.detach()))
        return x + torch.cat([keys for keys, _ in past]).sum()

    with pytest.raises(DlbenchError, match=r"reads the older entries.* past grew from"):
        timing(fn, Input(1, 8), phase=phase)


def test_a_log_a_counter_and_a_workspace_keep_their_time():
    kept = {"log": torch.zeros(0), "lines": [], "calls": 0, "workspace": torch.zeros(0)}

    def fn(x):
        time.sleep(0.001)
        kept["calls"] += 1
        kept["lines"].append("called")
        kept["log"] = torch.cat([kept["log"], x[:1]])
        kept["workspace"] = torch.zeros(100 * min(kept["calls"], 30))
        return x * 2

    assert timing(fn, Input(8)).retained_memory == 0


def test_the_summary_tells_of_each_and_growth_fails_its_test(project):
    source = """
        import itertools, time
        pytestmark = pytest.mark.dlbench(phases=["forward"])
        calls, kept, history, memo = itertools.count(), [], [], set()

        def test_stall(dlbench):
            dlbench(lambda: time.sleep(0.02 * (next(calls) % 20 == 0)), check=False)

        def test_leak(dlbench):
            dlbench(lambda: (kept.append(torch.ones(25_000)), time.sleep(0.001)), check=False)

        def test_cache(dlbench):
            def fn(x):
                time.sleep(0.003 * (float(x.sum()) not in memo))
                memo.add(float(x.sum()))
                return x * 2
            dlbench(fn, Input(8), reference=lambda x: x * 2)

        def test_growth(dlbench):
            dlbench(lambda: (history.append(0), time.sleep(1e-4 * len(history))), check=False)
    """
    result = project.run(source)
    result.assert_outcomes(passed=3, failed=1)
    result.stdout.fnmatch_lines(["Each call of this code is slower*history grew from * entries."])
    result.stdout.fnmatch_lines(["*one call in 20 stalls for *", "*each call keeps * for good*"])
    result.stdout.fnmatch_lines(["*so it was timed on new ones*"])
    timings = {name.partition("[")[0]: one["timing"] for name, one in project.results.items()}
    assert list(timings) == ["test_stall", "test_leak", "test_cache"]
    assert timings["test_stall"]["median"]["value"] >= 0.001
    assert timings["test_stall"]["measurements"][0]["calls_in_a_row"] >= 200
    if allocator.allocated():
        assert timings["test_leak"]["retained_memory"] == pytest.approx(100_000, rel=0.2)


def test_cyclic_garbage_is_no_leak():
    last = []

    def fn():
        cycle = [torch.ones(100_000)]
        cycle.append(cycle)
        last[:] = [cycle]
        time.sleep(0.002)

    assert timing(fn).retained_memory == 0


def figure(*samples, period=50, stall=None, **fields):
    """One process. Its samples span the period of `stall`."""
    calls = stall.every if stall else 1
    measurement = records.Measurement([*samples] * 2, calls, 1, True, 0, False, "time")
    measurement = replace(measurement, longest_period=period, stall=stall)
    median, conditions = records.Estimate(*[samples[0]] * 3), records.Conditions("", 1, "", "")
    found = records.Timing(median, 1, [measurement], conditions, *[None] * 5, {})
    identity = records.Identity("", "", "", "", {}, {})
    return records.BenchmarkTime.of(records.Result(identity, {}, None, replace(found, **fields)))


def test_a_leak_on_a_device_is_read_from_its_peaks():
    class Card:
        held, peak = 0, 0

        def timer(self, device):
            return lambda run: run()

        def device_memory(self, device, run):
            before = self.peak = self.held
            run()
            return self.peak - before

        def call(self):
            self.peak = max(self.peak, self.held + 9_000_000)
            self.held += 400_000

    card = Card()
    workload = Workload(lambda _: nullcontext(card.call))
    found = LeakSearch(card, "cuda0", workload, print).added_to(figure(1e-3).timing, 0)
    assert (found.retained_memory, found.retained_device_memory) == (0, 400_000)


@pytest.mark.parametrize(
    ("before", "peak", "after", "leaks"),
    [
        (0, 10**10, [400_000, 400_000], True),
        (0, 1000, [400_000, 0], False),
        (0, 1000, [200], False),
        (400_000, 10**6, [410_000], False),
        (400_000, 10**6, [800_000], True),
        (None, 1000, [400_000], True),
        (None, 390_000, [400_000], False),
    ],
)
def test_a_memory_limit_sees_a_new_leak(before, peak, after, leaks):
    old = [figure(1.0, retained_memory=before, peak_memory=peak)]
    new = [figure(1.0, retained_memory=size, peak_memory=peak) for size in after]
    assert ("it leaks" in (memory.growth(old, new, 0.1) or "")) is leaks
    assert memory.growth(old, new, None) is None


def test_a_memory_limit_sees_a_workspace_that_an_earlier_call_made():
    def holding(size):
        layer, kept = torch.nn.Linear(8, 8), {}

        def fn(x):
            if not kept:
                kept["workspace"] = torch.ones(size)
            return layer(x)

        return timing(fn, Input(8)).workspace_memory

    assert (holding(0), holding(5_000_000)) == (0, 20_000_000)
    old, new, unknown = (
        [figure(1.0, peak_memory=10**6, workspace_memory=size)] for size in (0, 20_000_000, None)
    )
    assert "grew from 1.0 MB to 21.0 MB" in memory.growth(old, new, 0.1)
    assert memory.growth(new, new, 0.1) is memory.growth(unknown, new, 0.1) is None


STALL = records.Stall(10, 4.0, 0.4, True)


@pytest.mark.parametrize(
    ("old", "new", "limit", "outcome"),
    [
        (figure(1.0), figure(1.4, stall=STALL), None, "slower"),
        (figure(1.0), figure(1.27, stall=STALL), None, "slower"),
        (figure(1.0), figure(1.4, stall=STALL), 0.8, "same"),
        (figure(1.0), figure(1.0, stall=STALL), None, "same"),
        (figure(1.4, stall=STALL), figure(1.5, stall=STALL), None, "same"),
        (figure(*[1.0] * 9, 5.0, period=None), figure(1.4, stall=STALL), None, "same"),
        (figure(1.0, period=None), figure(1.4, stall=STALL), None, "slower"),
    ],
    ids=["new", "fast spell", "allowed", "paid for", "shared", "unseen by old", "old release"],
)
def test_stored_numbers_see_a_new_stall_through_the_drift(old, new, limit, outcome):
    assert stored.verdict(old, [new], 0.1, Limits(limit), 8).outcome == outcome


@pytest.mark.parametrize(
    ("seconds", "outcome", "more"),
    [
        ([1.0], "same", False),
        ([2.0, 1.0], "same", True),
        ([2.0, 1.0, 1.0], "same", False),
        ([2.0, 2.0, 1.0], "inconclusive", True),
        ([2.0, 2.0, 2.0, 2.0, 0.87], "inconclusive", False),
        ([1.7, 1.1, 1.8, 1.8, 1.8], "inconclusive", False),
        ([2.0] * 5, "slower", False),
    ],
)
def test_one_lucky_process_does_not_clear_a_slowdown(seconds, outcome, more):
    found = stored.verdict(figure(1.0), list(map(figure, seconds)), 0.1, Limits(), 8)
    assert (found.outcome, stored.needs_another_process(found, len(seconds))) == (outcome, more)
