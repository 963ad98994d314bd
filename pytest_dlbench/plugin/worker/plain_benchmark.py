"""In a worker: gives tests of pytest-benchmark's own fixture a result that a gate can compare."""

import sys
import time
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pytest

from pytest_dlbench import frameworks
from pytest_dlbench.benchmark.calls import plain_arguments
from pytest_dlbench.benchmark.profiles.rounds import ProfileOrder, ProfileRounds, open_profiler
from pytest_dlbench.devices.cpu import cpu_name
from pytest_dlbench.plugin import options, pytest_benchmark_internals
from pytest_dlbench.plugin.parametrization import parametrization_of
from pytest_dlbench.plugin.reports import REPORT_DATA, ReportData
from pytest_dlbench.plugin.worker import todays_inputs
from pytest_dlbench.plugin.worker.task import WORKER_TASK, WORLD
from pytest_dlbench.results import estimates
from pytest_dlbench.results.records import (
    ENERGY_NEEDS_FIXTURE,
    PLAIN_BENCHMARK,
    Conditions,
    Estimate,
    Identity,
    Measurement,
    Result,
    Timing,
    to_json,
)
from pytest_dlbench.settings import TimingSettings
from pytest_dlbench.timing import Engine, Workload, spin


class PlainBenchmarks:
    """A pytest plugin that intercepts the `benchmark` fixture of each test without `dlbench`."""

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(
        self, fixturedef: pytest.FixtureDef[Any], request: pytest.FixtureRequest
    ) -> Generator[None, Any, Any]:
        fixture = yield
        if fixturedef.argname == "benchmark" and "dlbench" not in request.fixturenames:
            test = _PlainBenchmark(request.node, fixture)
            exchange = partial(todays_inputs.exchange, request.node, None)
            pytest_benchmark_internals.intercept(
                fixture, exchange, test.sample_in_turns, test.record
            )
        return fixture


class _OwnTimer:
    """A timer for pytest-benchmark's loop, which times itself with the test's own clock."""

    name = "pytest-benchmark's"

    def __call__(self, run: Callable[[], object]) -> float:
        start = time.perf_counter()
        seconds = run()
        # The engine also times calls of its own, which return nothing.
        return seconds if isinstance(seconds, int | float) else time.perf_counter() - start


@dataclass
class _PlainBenchmark:
    """One such test. `in_turns` is its measurement, if it has taken turns."""

    item: pytest.Item
    fixture: Any
    in_turns: Measurement | None = None

    def sample_in_turns(self, loop: Callable[[int], float]) -> Measurement | None:
        """None if there is nobody to take turns with, or on ranks, which would get out of step."""
        config = self.item.config
        task = config.stash[WORKER_TASK]
        if task.next_turn is None or task.turn is None or WORLD in config.stash:
            return None
        max_time, _ = pytest_benchmark_internals.budget(self.fixture)
        settings = TimingSettings(max_time=max_time).in_turns(task.turn)
        workload = Workload(lambda calls: nullcontext(partial(loop, calls)))
        if task.profile:
            _profile(workload, task.profile)
            return Measurement([loop(1)], 1, 0, True, 0, None, "turns")
        engine = Engine(_OwnTimer(), settings, idle=spin)
        self.in_turns = engine.take_turns(workload, task.next_turn, task.known)
        return self.in_turns

    def record(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        samples, calls = pytest_benchmark_internals.samples(self.fixture)
        measurement = self.in_turns or Measurement(samples, calls, 0, True, 0, None, "time")
        given = {f"input {key}": value for key, value in (*enumerate(args), *kwargs.items())}
        shapes = {name: _shape(value) for name, value in given.items()}
        identity = Identity(
            PLAIN_BENCHMARK,
            "cpu",
            "",
            "forward",
            {name: shape for name, shape in shapes.items() if shape},
            {},
            arguments=plain_arguments.describe(args, kwargs),
        )
        threads = options.offered_threads(self.item.config)
        conditions = Conditions(cpu_name(), threads, _OwnTimer.name, "system")
        result = Result(
            identity, {}, None, _timing(measurement, conditions), offered_threads=threads
        )
        result = replace(result, parametrization=parametrization_of(self.item))
        self.item.stash[REPORT_DATA] = ReportData(
            self.fixture, str(self.item.nodeid), to_json(result)
        )


def _profile(workload: Workload, order: ProfileOrder) -> None:
    """Such a test names no framework, so the first one that has been imported is asked."""
    imported = (name for name in frameworks.names() if name in sys.modules)
    adapter = next(map(frameworks.load, imported), None)
    with open_profiler(adapter, "cpu") as profiler:
        ProfileRounds(workload, _OwnTimer(), adapter, profiler).take(order)


def _timing(measurement: Measurement, conditions: Conditions) -> Timing:
    samples = measurement.samples
    if len(samples) > 1:
        median = estimates.median(samples)
    else:  # It gets its interval when it is merged with those of other processes.
        median = Estimate(samples[0], samples[0], samples[0])
    timing = Timing(median, samples[0], [measurement], conditions, None, None, None, None, None, {})
    absent = (name for name, value in vars(timing).items() if value is None)
    missing = dict.fromkeys(absent, "it needs the dlbench fixture")
    return replace(timing, missing=missing | {"energy": ENERGY_NEEDS_FIXTURE})


def _shape(value: Any) -> str | None:
    """The dtype and shape of any framework's tensor, or None for another value."""
    try:
        return f"{value.dtype}{list(map(int, value.shape))}"
    except (AttributeError, TypeError):
        return None
