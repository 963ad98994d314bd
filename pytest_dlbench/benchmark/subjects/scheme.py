"""A training scheme or a compressor as a benchmark."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from pytest_dlbench import frameworks
from pytest_dlbench.benchmark.benchmark import Benchmark
from pytest_dlbench.benchmark.ranks import compression, learner, scaling
from pytest_dlbench.benchmark.ranks.team import Team
from pytest_dlbench.benchmark.ranks.timer import Lockstep, described
from pytest_dlbench.benchmark.ranks.world import Ranks
from pytest_dlbench.benchmark.training.fit import Fit
from pytest_dlbench.checks.ranks.compressor import CompressorCheck
from pytest_dlbench.checks.ranks.scheme import SchemeCheck
from pytest_dlbench.checks.step import Step
from pytest_dlbench.communication import ExchangeReading, Replicas, require_schemes
from pytest_dlbench.compressors import Compressor
from pytest_dlbench.errors import CannotRun, DlbenchError
from pytest_dlbench.optimizers import Recipe, Sgd
from pytest_dlbench.results.records import Check, Result
from pytest_dlbench.schemes import Scheme
from pytest_dlbench.timing import Workload

# Timed steps go through this many batches with drawn labels, so that there is little to memorise.
_BATCHES = 8
_TWIN = Compressor()


@dataclass(frozen=True)
class Job:
    """Attributes:
    trains: Whether to train on the data of `fit` too.
    """

    scheme: Scheme
    fit: Fit
    recipe: Recipe | None
    trains: bool
    check: bool


def run(benchmark: Benchmark, ranks: Ranks, job: Job) -> Result:
    scheme, cell = job.scheme, benchmark.cell
    if not isinstance(scheme, Scheme):
        raise DlbenchError(
            "Give a scheme such as schemes.Ddp(), or one such as compressors.Fp16()."
        )
    if scheme.framework != cell.framework:
        raise DlbenchError(f'{scheme} needs the marker\'s frameworks="{scheme.framework}".')
    if cell.dtype != "fp32" or cell.precision == "autocast" or cell.mode:
        raise CannotRun("a scheme runs in fp32 or tf32, and in its framework's usual mode")
    if scheme.workers(ranks.size) < 1:
        raise CannotRun(f"{scheme} needs a rank beside its server")
    module = require_schemes(frameworks.distributed(cell.framework), cell.framework)
    link = ranks.world.communicator(cell.framework, ranks.device)
    maker = module.prepare(scheme, ranks.world.site, link, ranks.device, benchmark.settings.threads)
    # TensorFlow has just been shown this rank's GPU alone.
    device = "cuda0" if link is None and ranks.device != "cpu" else ranks.device
    phases = ["forward", "train"] if job.trains and job.check else ["train"]
    own = replace(
        benchmark, cell=replace(cell, device=device), phases=phases, shared=None, card=ranks.device
    )

    def then(step: Step, result: Result) -> Result:
        if not isinstance(step.recipe.optimizer, Sgd):
            raise DlbenchError("A scheme trains with optimizers.Sgd, with or without momentum.")
        team = Team(replace(ranks, device=device), step, job.fit, maker, benchmark.seed)
        identity = replace(
            result.identity, device=cell.device, ranks=ranks.size, scheme=str(scheme)
        )
        return _Run(own, team, job).finish(replace(result, identity=identity))

    return replace(own, min_speedup=None).run(
        job.fit.call(recipe=job.recipe, check=job.check), then
    )


class _Run:
    def __init__(self, benchmark: Benchmark, team: Team, job: Job) -> None:
        self._benchmark, self._team, self._job, self._scheme = benchmark, team, job, job.scheme
        self._compresses = isinstance(job.scheme, Compressor)

    def _verified(self, model: Check) -> Check:
        """A compressor's twin shows that DDP is wired rightly around the model."""
        team, start = self._team, time.perf_counter()
        self._benchmark.progress(f"checking {self._scheme}")
        exact = _TWIN if self._compresses else self._scheme
        check = SchemeCheck(team, exact, team.replicas(exact))
        check.verify()
        against = "one process on the combined batch" if exact.synchronous else "its definition"
        if isinstance(self._scheme, Compressor):
            probe = CompressorCheck(team, self._scheme)
            probe.verify(team.replicas(self._scheme))  # type: ignore[arg-type]
            against += f"; the compressor against {probe.against}"
        return replace(
            model,
            against=f"{model.against}; the ranks against {against}",
            worst_error=max(model.worst_error, check.error),
            power=max(model.power or 0.0, check.power),
            seconds=model.seconds + time.perf_counter() - start,
        )

    def _workload(self, replicas: Replicas) -> Workload:
        drawn = [self._team.batches(replicas.numbers, turn) for turn in range(_BATCHES)]

        @contextmanager
        def steps(calls: int) -> Iterator[Callable[[], object]]:
            drawn.append(drawn.pop(0))
            yield partial(replicas.run, drawn[0], calls * self._scheme.steps_in_a_round)

        return Workload(steps)

    def finish(self, result: Result) -> Result:
        team, scheme, benchmark = self._team, self._scheme, self._benchmark
        team.ranks.share(None, "the end of the model's check")
        result = replace(result, check=result.check and self._verified(result.check))
        if not benchmark.timed:
            return result
        start = time.perf_counter()
        sides = [team.replicas(scheme)]
        sides[0].run(team.batches(sides[0].numbers, 0), scheme.steps_in_a_round)
        first_call = time.perf_counter() - start
        sides += [team.replicas(_TWIN)] if self._compresses and benchmark.whole else []
        workloads, engine = list(map(self._workload, sides)), sides[0].engine
        timer = Lockstep(benchmark, team.ranks, scheme.steps_in_a_round)
        items = team.step.case.timed.sizes["batch"] * scheme.workers(team.ranks.size)
        timing = timer.take(workloads, first_call, str(_TWIN), items=items)
        sent = [timer.bytes_sent(workload, engine) for workload in workloads]
        fields: dict[str, Any] = {"bytes_sent": sent[0]}
        if benchmark.whole:
            result, more = self._rest(result, sides, workloads[0], timer, sent)
            fields |= more
        if result.check:
            SchemeCheck(team, scheme, sides[0]).require_equal("after timing")
        record = described(team.ranks, engine, timing.conditions.threads, **fields)
        return replace(result, timing=timing, distributed=record)

    def _rest(
        self, result: Result, sides: list[Any], own: Workload, timer: Lockstep, sent: list[Any]
    ) -> tuple[Result, dict[str, Any]]:
        """Training, and what is measured beside the step. Returns more fields for the record."""
        team, progress, trains = self._team, self._benchmark.progress, self._job.trains
        found, missing = scaling.measure(team, self._scheme, timer, own)
        trained: list[ExchangeReading] = []
        train = partial(learner.train, team, self._scheme, trained)
        training = self._benchmark.watching(train) if trains else None
        fields = {"scaling": found, "missing": missing}
        if self._compresses:
            ours, twin = compression.readings(team, sides)
            sent = [ours.sent, twin.sent] if None in sent else sent
            twin_training = learner.train(team, _TWIN, [], progress) if trains else None
            record, absent = compression.record(ours, twin, sent, trained, twin_training)
            fields |= {"compression": record, "missing": missing | absent, "bytes_sent": sent[0]}
        return replace(result, training=training), fields
