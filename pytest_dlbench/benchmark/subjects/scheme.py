"""A training step on ranks, under a scheme or a compressor."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import cast

from pytest_dlbench import frameworks
from pytest_dlbench.benchmark.ranks import compression
from pytest_dlbench.benchmark.ranks.scaling import measure_scaling
from pytest_dlbench.benchmark.ranks.timer import RankTimer
from pytest_dlbench.benchmark.ranks.training import train_replicas
from pytest_dlbench.benchmark.ranks.world import Ranks
from pytest_dlbench.benchmark.settings import BenchmarkSettings
from pytest_dlbench.benchmark.subject import (
    CheckedSubject,
    ExtraFigures,
    Subject,
    TimedCode,
    Work,
    Workloads,
)
from pytest_dlbench.benchmark.subjects.call import CallSubject
from pytest_dlbench.benchmark.subjects.step import CheckedStep
from pytest_dlbench.benchmark.training.loop import with_telemetry
from pytest_dlbench.benchmark.training.setup import TrainingSetup
from pytest_dlbench.checks import UNCOMPRESSED, CompressorChecker, ReplicatedModel, SchemeChecker
from pytest_dlbench.communication import (
    CompressedReplicas,
    ExchangeReading,
    Replicas,
    ReplicasBuilder,
    require_schemes,
)
from pytest_dlbench.compressors import Compressor
from pytest_dlbench.errors import CannotRun, DlbenchError
from pytest_dlbench.optimizers import Recipe, Sgd
from pytest_dlbench.results.records import Distributed, LayerTime, Timing, Training
from pytest_dlbench.schemes import Scheme
from pytest_dlbench.timing import Workload

# Timed steps go through this many batches with drawn labels, so that there is little to memorise.
_BATCHES = 8


@dataclass
class SchemeSubject(Subject):
    """The subject of `dlbench.scheme`. With `trains`, it trains on the setup's data too."""

    scheme: Scheme
    setup: TrainingSetup
    ranks: Ranks = field()
    recipe: Recipe | None = None
    trains: bool = False
    check: bool = True

    @property
    def has_rival(self) -> bool:
        """A compressor races its uncompressed twin."""
        return isinstance(self.scheme, Compressor)

    def adjusted(self, settings: BenchmarkSettings) -> BenchmarkSettings:
        """This also joins the ranks, which a framework has to do before it is first used."""
        self._require_runnable(settings)
        ranks = self.ranks
        framework = settings.cell.framework
        module = require_schemes(frameworks.distributed(framework), framework)
        communicator = ranks.world.communicator(framework, ranks.device)
        self._build_replicas = module.prepare(
            self.scheme, ranks.world.rank_info, communicator, ranks.device, settings.timing.threads
        )
        device = ranks.device
        if communicator is None and device != "cpu":
            device = "cuda0"  # TensorFlow has just been shown this rank's GPU alone.
        return replace(
            settings,
            cell=replace(settings.cell, device=device),
            driver_device=ranks.device,
            phases=["forward", "train"] if self.trains and self.check else ["train"],
            shared_checks=None,
        ).in_usual_mode()

    def checked(self, settings: BenchmarkSettings, cleanup: ExitStack) -> CheckedSubject:
        call = self.setup.call(recipe=self.recipe, check=self.check)
        plain = CheckedStep(CallSubject(call).checked_passes(settings, cleanup))
        if not isinstance(plain.step.recipe.optimizer, Sgd):
            raise DlbenchError("A scheme trains with optimizers.Sgd, with or without momentum.")
        return CheckedScheme(self, plain, self._build_replicas, settings)

    def _require_runnable(self, settings: BenchmarkSettings) -> None:
        scheme = self.scheme
        cell = settings.cell
        settings.require_train_phase("scheme")
        if not isinstance(scheme, Scheme):
            raise DlbenchError(
                "Give a scheme such as schemes.Ddp(), or one such as compressors.Fp16()."
            )
        if scheme.framework != cell.framework:
            raise DlbenchError(f'{scheme} needs the marker\'s frameworks="{scheme.framework}".')
        if settings.min_speedup and not self.has_rival:
            raise DlbenchError(
                f"The marker sets min_speedup, and {scheme} has nothing to race. Only a compressor "
                "has a rival, which is its uncompressed twin."
            )
        if cell.precision not in ("fp32", "tf32") or cell.mode:
            raise CannotRun("a scheme runs in fp32 or tf32, and in its framework's usual mode")
        if scheme.workers(self.ranks.size) < 1:
            raise CannotRun(f"{scheme} needs a rank beside its server")


class CheckedScheme(CheckedSubject):
    """A scheme whose updates follow its definition. `plain` is the model's step in one process."""

    def __init__(
        self,
        subject: SchemeSubject,
        plain: CheckedStep,
        build_replicas: ReplicasBuilder,
        settings: BenchmarkSettings,
    ) -> None:
        scheme = subject.scheme
        self._subject = subject
        self._scheme = scheme
        self._plain = plain
        self._settings = settings
        self._ranks = replace(subject.ranks, device=settings.cell.device)
        new_model = partial(subject.setup.native_model, plain.step)
        self._model = ReplicatedModel(
            self._ranks, plain.step, new_model, build_replicas, settings.seed
        )
        self._checker: SchemeChecker | CompressorChecker
        if isinstance(scheme, Compressor):
            self._checker = CompressorChecker(self._model, scheme, plain.check)
        else:
            self._checker = SchemeChecker(self._model, scheme, plain.check)
        self._ranks.share(None, "the end of the model's check")
        self.check = None
        if plain.check:
            settings.progress(f"checking {scheme}")
            self.check = self._checker.check()
        self.description = replace(plain.description, scheme=str(scheme))

    def workloads(self) -> Workloads:
        work = self._work()
        steps = self._scheme.steps_in_a_round
        start = time.perf_counter()
        self._replicas = self._checker.replicas_for_timing()
        self._replicas.run(self._model.batches(self._replicas.numbers, 0), steps)
        first_call = time.perf_counter() - start
        self._own = self._workload(self._replicas)
        self._twin: tuple[Replicas, Workload] | None = None
        rivals = {}
        if self._subject.has_rival and self._settings.is_first_process:
            twin = self._model.replicas(UNCOMPRESSED)
            self._twin = twin, self._workload(twin)
            rivals[str(UNCOMPRESSED)] = TimedCode(self._twin[1])
        self._timer = RankTimer(self._settings, self._ranks, steps)
        return Workloads(
            own=TimedCode(self._own, "compressed" if self._subject.has_rival else None),
            rivals=rivals,
            first_call=self._timer.slowest(first_call),
            work=work,
            rank_timer=self._timer,
        )

    def check_again(self) -> None:
        self._checker.check_again()

    def layer_times(self) -> list[LayerTime] | None:
        """Those of the plain model, with no exchange."""
        return self._plain.layer_times()

    def extra_figures(self, timing: Timing) -> ExtraFigures:
        engine = self._replicas.engine
        sent = self._timer.bytes_sent(self._own, engine)
        if not self._settings.is_first_process:
            return ExtraFigures(distributed=self._timer.distributed_record(engine, timing, sent))
        twin_sent = self._timer.bytes_sent(self._twin[1], engine) if self._twin else None
        scaling, missing = measure_scaling(self._model, self._scheme, self._timer, self._own)
        record = self._timer.distributed_record(engine, timing, sent)
        record = replace(record, scaling=scaling, missing=record.missing | missing)
        readings: list[ExchangeReading] = []
        training = None
        if self._subject.trains:
            training = with_telemetry(self._settings, partial(self._train, self._scheme, readings))
        if self._twin:
            record = self._with_compression(record, self._twin[0], twin_sent, readings)
        if self.check:
            self.check_again()  # These figures came from further steps of the same replicas.
        return ExtraFigures(training, record)

    def _work(self) -> Work:
        """Of all the workers' steps together."""
        workers = self._scheme.workers(self._ranks.size)
        batch = self._plain.step.case.timed.sizes["batch"]
        flops = self._plain.model.work().flops
        return Work(
            items=batch * workers,
            flops=flops * workers if flops else None,
            on_one_device=1 / min(workers, self._ranks.size),
        )

    def _workload(self, replicas: Replicas) -> Workload:
        batches = deque(self._model.batches(replicas.numbers, n) for n in range(_BATCHES))

        @contextmanager
        def steps(calls: int) -> Iterator[Callable[[], object]]:
            batches.rotate(-1)
            yield partial(replicas.run, batches[0], calls * self._scheme.steps_in_a_round)

        return Workload(steps)

    def _train(
        self, scheme: Scheme, readings: list[ExchangeReading], progress: Callable[[str], None]
    ) -> Training:
        """A compressor's steps are added to `readings`."""
        return train_replicas(self._model, self._subject.setup, scheme, readings, progress)

    def _with_compression(
        self,
        record: Distributed,
        twin: Replicas,
        twin_sent: float | None,
        training_readings: list[ExchangeReading],
    ) -> Distributed:
        both = cast(list[CompressedReplicas], [self._replicas, twin])
        ours, twins = compression.typical_steps(self._model, both)
        twin_training = None
        if self._subject.trains:
            twin_training = self._train(UNCOMPRESSED, [], self._settings.progress)
        return compression.added_to(
            record, ours, twins, twin_sent, training_readings, twin_training
        )
