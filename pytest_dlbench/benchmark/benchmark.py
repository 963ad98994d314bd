"""One benchmark in one cell of the matrix."""

import gc
from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from pytest_dlbench.adapter import (
    Adapter,
    SupportsAutograd,
    SupportsKernelTiming,
    SupportsTracing,
    require,
    supports,
)
from pytest_dlbench.benchmark import process_state, roofline
from pytest_dlbench.benchmark.call import Call
from pytest_dlbench.benchmark.calls import from_zoo, identity, layer_times, plain_arguments, work
from pytest_dlbench.benchmark.calls.repetition import Repetition
from pytest_dlbench.benchmark.calls.workloads import Timed, TimedStep
from pytest_dlbench.benchmark.gates import Gates, Passed, is_model
from pytest_dlbench.benchmark.models import Model
from pytest_dlbench.benchmark.stopwatch import Stopwatch, cache_for
from pytest_dlbench.checks.case import Case
from pytest_dlbench.checks.gate import Gate
from pytest_dlbench.checks.model.checker import ModelGate
from pytest_dlbench.checks.step import Step
from pytest_dlbench.devices import nvml
from pytest_dlbench.devices.driver import Unavailable
from pytest_dlbench.devices.monitor import Monitor
from pytest_dlbench.errors import CannotRun, CheckFailed, DlbenchError, Failure
from pytest_dlbench.optimizers import Recipe
from pytest_dlbench.results.records import Result, Training
from pytest_dlbench.settings import Cell, TimingSettings
from pytest_dlbench.timing import NextTurn, pin_allocator
from pytest_dlbench.zoo import Layer

# Models are full of reference cycles, and a collection takes a tenth of a second.
_WORTH_COLLECTING = 4_000_000

Then = Callable[[Step, Result], Result]


@dataclass(frozen=True)
class _Ready:
    """Checked code, set up to be timed."""

    timed: Timed | TimedStep
    recheck: Callable[[], None]


@dataclass(frozen=True)
class Benchmark:
    """Attributes:
    phases: All that the test declares. They are checked together, whichever one is timed.
    timed: False to check only.
    shared: Outcomes of checks, which the phases of one test have in common. None if this call
        stands for all of them.
    next_turn: Set when sampling takes turns with another process.
    layers: Whether to time each layer too.
    trace: Where to save a profile of one call.
    whole: False in a test's further processes, which measure nothing but its time.
    full_check: False in those too. They check a kernel at the timed shape alone.
    card: The GPU as the driver numbers it, where the framework has another number.
    """

    adapter: Adapter
    cell: Cell
    phases: Collection[str]
    seed: int
    settings: TimingSettings
    timed: bool
    shared: dict[Hashable, Passed | Failure] | None
    min_speedup: float | None = None
    size: str | None = None
    progress: Callable[[str], None] = lambda text: None
    next_turn: NextTurn | None = None
    layers: bool = False
    trace: Path | None = None
    whole: bool = True
    full_check: bool = True
    card: str | None = None

    def prepare(self, rival: object) -> None:
        if self.min_speedup and rival is None:
            raise DlbenchError(
                "The marker sets min_speedup, so dlbench needs rival= to race against."
            )
        if self.timed and self.settings.pin_allocator:
            pin_allocator()

    def run(self, asked: Call, then: Then | None = None) -> Result:
        """`then` takes over from the check of a training step, in place of its timing."""
        self.prepare(asked.rival)
        usual = self.adapter.usual_mode if isinstance(asked.fn, Model) else None
        cell = replace(self.cell, mode=self.cell.mode or usual)
        if isinstance(asked.fn, Model):
            process_state.clear_for(self.adapter, asked.fn.name)
        with process_state.process(self.adapter, cell, self.settings.threads):
            with ExitStack() as loans:
                result = replace(self, cell=cell)._run(asked, loans, then)
            if (result.parameters or 0) > _WORTH_COLLECTING:
                gc.collect()
            return result

    def _run(self, asked: Call, loans: ExitStack, then: Then | None) -> Result:
        described = (
            asked.fn.call(self.adapter).overridden(asked) if isinstance(asked.fn, Model) else asked
        )
        is_zoo = isinstance(described.fn, Layer)
        call = from_zoo.native_call(self.adapter, described) if is_zoo else described
        layer = {"layer": vars(asked.fn)} if isinstance(asked.fn, Layer) else {}
        plain = plain_arguments.describe(described.args, {**described.kwargs, **layer})
        case = loans.enter_context(process_state.case(self.adapter, self.cell, call, call.fn))
        # A kernel is checked as it is compiled, and a model part by part.
        key = identity.fingerprint(asked, case), is_model(case, call) or case.kernel.mode
        shared = {} if self.shared is None else self.shared
        earlier = shared.get(key)
        if isinstance(earlier, Failure):
            raise CheckFailed(earlier)
        try:
            gate, passed = self._gates.admit(case, call, call.reference, earlier)
            shared[key] = passed
            if self._pass not in passed.first_calls:
                raise CannotRun("it has no gradient, so there is no backward pass to time")
            step = self._step(gate, call)
            result = Result(
                replace(identity.of(asked, call, case, gate.first, self.size), arguments=plain),
                self.versions,
                passed.check,
                None,
                parameters=call.parameters or case.parameters or None,
            )
            if step and then:
                return then(step, result)
            if not self.timed:
                return result
            call = work.completed(call, described, case, gate.first, is_model(case, call))
            rival = (
                self._rival(case, call, described.reference or call.fn, loans)
                if call.rival
                else None
            )
            ready = [self._ready(gate, step, call)]
            with blaming_the_rival():
                ready += [self._ready(rival, self._step(rival, call), call)] if rival else []
            first_call = step.first_call if step else passed.first_calls[self._pass]
            result = self._time(result, case, call, ready, first_call)
            if step and call.train:
                return replace(result, training=self.watching(partial(call.train, step)))
            return result
        except CheckFailed as failed:
            shared[key] = failed.failure
            raise

    @property
    def versions(self) -> dict[str, str]:
        found = self.adapter.versions()
        with suppress(Unavailable):
            return found | ({"driver": nvml.driver_version()} if self._card else {})
        return found

    @property
    def _pass(self) -> str:
        return "forward" if self.cell.phase == "forward" else "backward"

    @property
    def _gates(self) -> Gates:
        passes = list(dict.fromkeys(p if p == "forward" else "backward" for p in self.phases))
        passes = passes if supports(self.adapter, SupportsAutograd) else ["forward"]
        own = passes if self.shared is None else [self._pass]
        return Gates(passes, own, self.seed, self.timed, self.progress, self.full_check)

    def _step(self, gate: Gate | ModelGate, call: Call) -> Step | None:
        if self.cell.phase != "train":
            return None
        self.progress("making the first step")
        step = Step(gate.case, gate.first, call.recipe or Recipe(), self.seed)
        if call.check:
            step.verify()
        return step

    def _rival(
        self, ours: Case, call: Call, model: Callable[..., Any], loans: ExitStack
    ) -> Gate | ModelGate:
        """A model's rival has weights of its own, and only the model itself can be given them."""
        assert call.rival is not None
        reference = model if is_model(ours, call) else call.reference or call.fn
        ours.put_back()
        case = loans.enter_context(process_state.case(self.adapter, self.cell, call, call.rival))
        with blaming_the_rival():
            gate = self._gates.admit_rival(case, call, reference)
        if self._pass not in gate.first.seconds:
            raise DlbenchError(
                "The rival has no gradient. Declare phases=['forward'], or use another."
            )
        return gate

    def _ready(self, gate: Gate | ModelGate, step: Step | None, call: Call) -> _Ready:
        if step:
            return _Ready(TimedStep(step), step.recheck if call.check else lambda: None)
        recheck = gate.prepare_recheck(self._pass) if call.check else None
        timed = Timed(gate.case, gate.first, self._pass)
        return _Ready(timed, lambda: recheck(timed.staged) if recheck else None)

    def _time(
        self, result: Result, case: Case, call: Call, ready: list[_Ready], first_call: float
    ) -> Result:
        amounts = call.work(self.cell.phase)
        for one in reversed(ready):
            one.timed.load()
        is_layer = self.cell.phase != "train" and not is_model(case, call)
        cache = cache_for(self.adapter, self.cell, self.settings.cache, is_layer)
        # A model's launches are part of its cost, unless a mode says otherwise.
        alone = (
            cache and supports(self.adapter, SupportsKernelTiming) and (is_layer or cache != "warm")
        )
        watch = replace(self.stopwatch, kernel_cache=cache if alone else None)
        rival_name = getattr(call.rival, "__name__", type(call.rival).__name__)
        timed = [one.timed for one in ready]
        repetitions = list(map(Repetition, timed, ("this code", "the rival")))
        timing = watch.take(timed, first_call, amounts, rival_name, call.percentiles, repetitions)
        trace = None
        if self.trace:
            with ready[0].timed.workload().batch(1) as run:
                trace = str(require(self.adapter, SupportsTracing).trace(run, self.trace))
        self.progress("checking again")
        for one in ready:
            with nullcontext() if one is ready[0] else blaming_the_rival():
                one.recheck()
        layers = layer_times.of(case) if self.layers and len(case.parts) > 1 else None
        share = None
        if self.whole:
            share = roofline.roofline(self.adapter, self.cell, timing, cache == "cold")
        result = replace(result, identity=replace(result.identity, cache=cache), roofline=share)
        return replace(result, timing=timing, flops=amounts["flops"], layers=layers, trace=trace)

    @property
    def stopwatch(self) -> Stopwatch:
        given = self.adapter, self.cell, self.settings, self.progress
        return Stopwatch(*given, self._card, self.next_turn, self.min_speedup)

    @property
    def _card(self) -> str | None:
        return None if self.cell.device == "cpu" else self.card or self.cell.device

    def watching(self, train: Callable[[Callable[[str], None]], Training]) -> Training:
        """`train` takes what it is to report its progress to."""
        if self._card is None:
            return train(self.progress)
        monitor = Monitor(self._card)
        return replace(train(monitor.with_readings(self.progress)), telemetry=monitor.record())


@contextmanager
def blaming_the_rival() -> Iterator[None]:
    try:
        yield
    except CheckFailed as failed:
        message = f"The rival does not compute the same thing: {failed.failure.message}"
        raise CheckFailed(replace(failed.failure, message=message)) from failed.__cause__
