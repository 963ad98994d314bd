"""Profiles a workload in turns with the other side, so that a drifting machine slows both alike."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from time import time_ns

from pytest_dlbench.adapter import Adapter, Timer, supports
from pytest_dlbench.benchmark.profiles.line_tracer import LineTracer
from pytest_dlbench.benchmark.profiles.summary import ProfiledBatch, TracedBatch, summarise
from pytest_dlbench.compare.causes.profiles import SideProfile
from pytest_dlbench.profiling import Profiler, SupportsProfiling
from pytest_dlbench.timing import Block, NextTurn, Workload, undisturbed_interpreter

# A batch is about this long. Reading a profile of small calls takes longer than making them.
_BATCH_SECONDS = 5e-4
_MOST_CALLS = 8
_WARM_UP_CALLS = 3
# Python's lines are traced up to this often, while that has taken less than so many seconds.
_MOST_TRACINGS, _TRACING_SECONDS = 3, 0.1


@dataclass(frozen=True)
class ProfileOrder:
    """Asks for a profile in the place of timings.

    Attributes:
        next_turn: Waits for the turn in which to take another round.
        trace: About where to save the framework's own trace of the first round.
        deliver: Takes the profile.
    """

    next_turn: NextTurn
    trace: Path
    deliver: Callable[[SideProfile], None]


def open_profiler(adapter: Adapter | None, device: str) -> AbstractContextManager[Profiler | None]:
    """To be entered before the code's first call. It gives None if there is no profiler."""
    if adapter and supports(adapter, SupportsProfiling):
        return adapter.profiler(device)
    return nullcontext()


class ProfileRounds:
    """Takes one side's profile of one workload. Without a `profiler` it sees only Python."""

    def __init__(
        self, workload: Workload, timer: Timer, adapter: Adapter | None, profiler: Profiler | None
    ) -> None:
        self._workload = workload
        self._timer = timer
        self._adapter = adapter
        self._profiler = profiler

    def take(self, order: ProfileOrder) -> None:
        """One round in each turn."""
        with undisturbed_interpreter():
            seconds = min(self._plain(1) for _ in range(_WARM_UP_CALLS))
            wanted = int(_BATCH_SECONDS / max(seconds, 1e-9))
            calls = max(1, min(wanted, _MOST_CALLS, self._workload.max_calls))
            plain: list[float] = []
            batches: list[ProfiledBatch] = []
            block: Block = []
            while order.next_turn(block):
                self._plain(calls)  # The other side has had the caches.
                plain.append(self._plain(calls))
                batches.append(self._profiled(calls, None if batches else order.trace))
                block = [(plain[-1] / calls, 0.0)]
            # Tracing a compiler at work would take minutes, and tell nothing.
            last = batches[-1].profile if batches else None
            traced = [] if last and last.compilations else list(self._tracings())
        threads = self._adapter.threads() if self._adapter else None
        order.deliver(replace(summarise(plain, batches, calls, traced), threads=threads))

    def _plain(self, calls: int) -> float:
        with self._workload.batch(calls) as run:
            return self._timer(run)

    def _profiled(self, calls: int, trace: Path | None) -> ProfiledBatch:
        seconds: list[float] = []

        @contextmanager
        def batch() -> Iterator[Callable[[], object]]:
            with self._workload.batch(calls) as run:
                yield lambda: seconds.append(self._timer(run))

        if self._profiler is None:
            return ProfiledBatch(0.0, None)
        profile = self._profiler.profile(batch(), trace)
        return ProfiledBatch(seconds[-1], profile)

    def _tracings(self) -> Iterator[TracedBatch]:
        start = time_ns()
        for _ in range(_MOST_TRACINGS):
            yield self._traced()
            if time_ns() - start > _TRACING_SECONDS * 1e9:
                return

    def _traced(self) -> TracedBatch:
        """Setting up is traced too, since it holds the forward pass of a backward one."""
        tracer = LineTracer(self._adapter)
        started: list[int] = []

        @contextmanager
        def batch() -> Iterator[Callable[[], object]]:
            with tracer.tracing(), self._workload.batch(1) as run:
                started.append(time_ns())
                yield lambda: self._timer(run)

        if self._profiler:
            operators = self._profiler.profile(batch(), None).operators
            return TracedBatch(tracer, operators, started[-1])
        with batch() as run:
            run()
        return TracedBatch(tracer, (), started[-1])
