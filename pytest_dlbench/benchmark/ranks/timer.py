"""Timing on ranks. They share one clock and one time for each sample, so all decide alike."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from pytest_dlbench.benchmark import stopwatch
from pytest_dlbench.benchmark.benchmark import Benchmark
from pytest_dlbench.benchmark.ranks import tcp_counters
from pytest_dlbench.benchmark.ranks.world import Ranks
from pytest_dlbench.errors import CheckFailed, Failure
from pytest_dlbench.results.records import Distributed, Measurement, Timing, from_json, to_json
from pytest_dlbench.timing import Workload

# Ranks leave a barrier some tens of microseconds apart. On shared cores, gloo's calls also wait
# for the scheduler's tick, which a sample's first call escapes: at 25 ms that read 12% too fast.
_SHORTEST_SAMPLE = 0.1
# Engines whose traffic goes over TCP and nothing else.
_OVER_TCP = ("gloo", "grpc")


class Lockstep:
    """A timer: ranks start together, and the slowest one is the time."""

    def __init__(self, benchmark: Benchmark, ranks: Ranks, per_call: int = 1) -> None:
        """A call that is `per_call` steps is counted as one of them."""
        self._benchmark, self._ranks, self._per_call = benchmark, ranks, per_call
        self._own = benchmark.adapter.timer(ranks.device)
        self.name = f"{self._own.name}, slowest rank"
        self._link = ranks.world.communicator(ranks.framework, ranks.device)
        self._now: float = ranks.share(time.perf_counter(), "timing")[0]
        self._settings = replace(benchmark.settings, shortest_sample=_SHORTEST_SAMPLE)

    def __call__(self, run: Callable[[], object]) -> float:
        # This meeting finds a rank that has skipped a collective. The engine's own is tighter.
        self._ranks.share(None, "the start of a sample")
        if self._link:
            self._link.barrier()
        own = self._own(run), time.perf_counter()
        every = self._ranks.share(own, "the end of a sample")
        self._now = every[0][1]
        return float(max(seconds for seconds, _ in every)) / self._per_call

    def _pace(self) -> stopwatch.Pace:
        # To the scheduler the other ranks are other processes, so no sample is dropped for them.
        return stopwatch.Pace(self, lambda: self._now, lambda: None)

    def take(
        self, workloads: Sequence[Workload], first_call: float, rival: str = "", **work: float
    ) -> Timing:
        watch = replace(self._benchmark.stopwatch, settings=self._settings, pace=self._pace())
        slowest = max(self._ranks.share(first_call, "the first call"))
        timing = watch.take(list(map(stopwatch.Plain, workloads)), slowest, work, rival)
        conditions = replace(timing.conditions, hosts=len(set(self._ranks.world.site.hosts)))
        return replace(timing, conditions=conditions)

    def measure(self, workloads: Sequence[Workload], share: float = 1.0) -> list[Measurement]:
        """In alternation, for a `share` of the usual budget and length of sample."""
        budget, shortest = self._settings.max_time * share, _SHORTEST_SAMPLE * share
        settings = replace(self._settings, max_time=budget, shortest_sample=shortest)
        return self._pace().engine(settings, self._benchmark.progress).measure(workloads)

    def bytes_sent(self, workload: Workload, engine: str, calls: int = 4) -> float | None:
        """By a rank in a call, on average."""
        if engine not in _OVER_TCP:
            return None
        calls = min(calls, workload.max_calls)
        with workload.batch(calls) as run:
            # A rank may go on sending for another after its own call, so a meeting ends the count.
            meet = partial(self._ranks.share, None, "counting bytes")
            meet()
            meeting, own = (
                tcp_counters.sent_during(meet),
                tcp_counters.sent_during(lambda: (self._own(run), meet())),
            )
        every = self._ranks.share(own and max(own - (meeting or 0), 0), "the bytes sent")
        return None if None in every else float(sum(every) / len(every) / calls / self._per_call)


def described(ranks: Ranks, engine: str, threads: int, **measured: object) -> Distributed:
    """What is None among `measured` has to have its reason under `missing`."""
    site = ranks.world.site
    record = Distributed(
        engine=engine,
        ranks=ranks.size,
        hosts=len(set(site.hosts)),
        loopback=site.on_one_host and ranks.device == "cpu",
        shared_cores=ranks.device == "cpu" and ranks.world.shares_cores(threads),
        **measured,  # type: ignore[arg-type]
    )
    if record.bytes_sent is None:
        why = f"they are read from Linux's TCP counters, which do not see all of {engine}"
        return replace(record, missing=record.missing | {"bytes_sent": why})
    return record


def agree(ranks: Ranks, check: Callable[[], object]) -> None:
    """If `check` fails on any rank, it fails on all of them, which keeps them in step."""
    try:
        check()
        own = None
    except CheckFailed as failed:
        own = to_json(failed.failure)
    every = ranks.share(own, "the verdict")
    if wrong := [rank for rank, failure in enumerate(every) if failure]:
        failure = from_json(Failure, every[wrong[0]])
        where = "every rank" if len(wrong) == ranks.size else f"rank {', '.join(map(str, wrong))}"
        where += f" of {ranks.size}" * (len(wrong) < ranks.size)
        raise CheckFailed(replace(failure, message=f"On {where}: {failure.message}"))
