"""Timing on ranks. They share one clock and one time for each sample, so all decide alike."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from pytest_dlbench.benchmark.ranks import tcp_counters
from pytest_dlbench.benchmark.ranks.world import Ranks
from pytest_dlbench.benchmark.settings import BenchmarkSettings
from pytest_dlbench.results.records import Distributed, Measurement, Timing
from pytest_dlbench.settings import TimingSettings
from pytest_dlbench.timing import Engine, Workload

T = TypeVar("T")

# Ranks leave a barrier some tens of microseconds apart. On shared cores, gloo's calls also wait
# for the scheduler's tick, which a sample's first call escapes: at 25 ms that read 12% too fast.
_SHORTEST_SAMPLE = 0.1
# Engines whose traffic goes over TCP and nothing else.
_OVER_TCP = ("gloo", "grpc")
_CALLS_TO_COUNT_BYTES = 4


class RankTimer:
    """A timer under which ranks start together, and the slowest one is the time.

    A call that makes `steps_per_call` steps is counted as one of them.
    """

    def __init__(self, settings: BenchmarkSettings, ranks: Ranks, steps_per_call: int = 1) -> None:
        self._settings = settings
        self._ranks = ranks
        self._steps_per_call = steps_per_call
        self._own_timer = settings.adapter.timer(ranks.device)
        self._communicator = ranks.world.communicator(ranks.framework, ranks.device)
        self._now: float = ranks.share(time.perf_counter(), "timing")[0]
        self.name = f"{self._own_timer.name}, slowest rank"
        self.hosts = ranks.world.host_count

    def __call__(self, run: Callable[[], object]) -> float:
        # Sharing finds a rank that has skipped a collective. The engine's own barrier is tighter.
        self._ranks.share(None, "the start of a sample")
        if self._communicator:
            self._communicator.barrier()
        seconds = self._own_timer(run)
        every = self._ranks.share((seconds, time.perf_counter()), "the end of a sample")
        _, self._now = every[0]
        return float(max(seconds for seconds, _ in every)) / self._steps_per_call

    def clock(self) -> float:
        """The first rank's time at the end of the last sample."""
        return self._now

    def slowest(self, first_call: float) -> float:
        return float(max(self._ranks.share(first_call, "the first call")))

    def of_first_rank(self, reading: T) -> T:
        first: T = self._ranks.share(reading, "a reading")[0]
        return first

    def engine(
        self, settings: TimingSettings, progress: Callable[[str], None], share: float = 1.0
    ) -> Engine:
        """For a `share` of the usual budget and length of sample."""
        settings = replace(
            settings, max_time=settings.max_time * share, shortest_sample=_SHORTEST_SAMPLE * share
        )
        # To the system's scheduler the other ranks are other processes, so waits are not watched.
        return Engine(self, settings, progress=progress, clock=self.clock, watch=lambda: None)

    def measure(self, workloads: Sequence[Workload], share: float) -> list[Measurement]:
        """In alternation, for a figure beside the benchmark's own time."""
        engine = self.engine(self._settings.timing, self._settings.progress, share)
        return engine.measure(workloads)

    def bytes_sent(self, workload: Workload, engine: str) -> float | None:
        """By a rank in a call, on average. None if the system does not count them."""
        if engine not in _OVER_TCP:
            return None
        calls = min(_CALLS_TO_COUNT_BYTES, workload.max_calls)

        def wait_for_all() -> None:
            self._ranks.share(None, "counting bytes")

        with workload.batch(calls) as run:

            def run_and_wait() -> None:
                self._own_timer(run)
                wait_for_all()  # A rank may go on sending for another after its own call.

            wait_for_all()
            for_waiting = tcp_counters.sent_during(wait_for_all)
            own = tcp_counters.sent_during(run_and_wait)
        if own is not None:
            own = max(own - (for_waiting or 0), 0)
        every = self._ranks.share(own, "the bytes sent")
        if None in every:
            return None
        return float(sum(every) / len(every) / calls / self._steps_per_call)

    def distributed_record(self, engine: str, timing: Timing, sent: float | None) -> Distributed:
        """What every result on ranks has. `sent` is from `bytes_sent`."""
        ranks = self._ranks
        on_cpu = ranks.device == "cpu"
        missing = {}
        if sent is None:
            missing["bytes_sent"] = (
                f"they are read from Linux's TCP counters, which do not see all of {engine}"
            )
        return Distributed(
            engine=engine,
            ranks=ranks.size,
            hosts=self.hosts,
            loopback=on_cpu and self.hosts == 1,
            shared_cores=on_cpu and ranks.world.shares_cores(timing.conditions.threads),
            bytes_sent=sent,
            missing=missing,
        )
