"""A function that every rank calls."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace

from pytest_dlbench import frameworks
from pytest_dlbench.adapter import SupportsAutograd, supports
from pytest_dlbench.benchmark import batches, memory_limits
from pytest_dlbench.benchmark.calls import plain_arguments
from pytest_dlbench.benchmark.calls.call import Call
from pytest_dlbench.benchmark.calls.choices import CallChoices
from pytest_dlbench.benchmark.ranks.timer import RankTimer
from pytest_dlbench.benchmark.ranks.world import Ranks
from pytest_dlbench.benchmark.settings import BenchmarkSettings
from pytest_dlbench.benchmark.subject import (
    CheckedSubject,
    Description,
    ExtraFigures,
    Subject,
    TimedCode,
    Workloads,
)
from pytest_dlbench.checks import Arguments, FunctionOnRanks, FunctionOnRanksChecker
from pytest_dlbench.errors import CannotRun, DlbenchError
from pytest_dlbench.results.records import Check, Timing
from pytest_dlbench.settings import DECODING_PHASES
from pytest_dlbench.timing import Workload

# The keywords of `dlbench(...)` that have no meaning on ranks, with their defaults.
_REFUSED = {"rival": None, "order": 1, "recipe": None, "percentiles": False, "model": None}


@dataclass(frozen=True)
class FunctionOnRanksSubject(Subject):
    """The subject of `dlbench(fn, ...)` on ranks."""

    call: Call
    ranks: Ranks = field()

    def adjusted(self, settings: BenchmarkSettings) -> BenchmarkSettings:
        for keyword, default in _REFUSED.items():
            if getattr(self.call, keyword) != default:
                raise DlbenchError(f"{keyword}= does not apply to a function on ranks.")
        if settings.cell.phase == "train" or not callable(self.call.fn):
            raise DlbenchError("On ranks, dlbench takes a function. Train with dlbench.scheme.")
        if settings.cell.phase in DECODING_PHASES:
            raise DlbenchError("Prefill and decode run in one process. Take ranks= off the marker.")
        return for_function_on_ranks(settings, self.ranks)

    def checked(self, settings: BenchmarkSettings, cleanup: ExitStack) -> CheckedSubject:
        def check(call: Call) -> Check | None:
            return CheckedFunctionOnRanks(call, self.ranks, settings).check

        choices = CallChoices(self.call)
        with choices.naming():
            checked = CheckedFunctionOnRanks(choices.timed, self.ranks, settings)
        if settings.full_check:
            checked.check = choices.with_others(checked.check, check)
        return checked


def for_function_on_ranks(settings: BenchmarkSettings, ranks: Ranks) -> BenchmarkSettings:
    if settings.cell.mode:
        raise DlbenchError(f"On ranks a function runs as it is, and not in {settings.cell.mode}.")
    return replace(
        settings,
        cell=replace(settings.cell, device=ranks.device),
        # gloo's page faults on its own buffers are a tenth of a large all-reduce. Users pay them.
        timing=replace(settings.timing, pin_allocator=False),
    )


class CheckedFunctionOnRanks(CheckedSubject):
    """A function that agrees with NumPy on every rank. `extra_sizes` are more sizes to check."""

    # Whether a sample's calls may all work on one buffer, although each overwrites it.
    reuses_buffers = False

    def __init__(
        self,
        call: Call,
        ranks: Ranks,
        settings: BenchmarkSettings,
        extra_sizes: Sequence[int] = (),
    ) -> None:
        adapter = settings.adapter
        cell = settings.cell
        self._call = call
        self._ranks = ranks
        self._settings = settings
        self._adapter = adapter
        self._engine = ranks.communicator.name
        arguments = Arguments(adapter, call.args, call.kwargs, call.inplace)
        has_backward = "backward" in settings.phases and supports(adapter, SupportsAutograd)
        self._function = FunctionOnRanks(adapter, cell, ranks, call.fn, arguments, has_backward)
        memory_limits.require_for_arguments(arguments, call.check)
        if cell.phase == "backward" and not self._function.sources:
            raise CannotRun("it has no gradient, so there is no backward pass to time")
        self._checker = FunctionOnRanksChecker(
            self._function,
            call.reference,
            settings.seed,
            call.allowed_error,
            call.output_dtype,
            extra_sizes,
        )
        settings.progress("checking")
        self.check = None
        if call.check:
            self.check = self._checker.check(only_timed_shape=not settings.full_check)
        else:
            self._checker.start_unchecked()
        self.description = self._describe()

    def workloads(self) -> Workloads:
        self._tensors = self._checker.stage_for_timing()
        self._first_values = {}
        if self._checker.overwritten:
            self._first_values = self._function.stage(self._checker.timed)
        self._timer = RankTimer(self._settings, self._ranks)
        return Workloads(
            own=TimedCode(self._workload()),
            first_call=self._timer.slowest(self._checker.first_call),
            work=self._call.work(self._settings.cell.phase),
            rank_timer=self._timer,
        )

    def check_again(self) -> None:
        self._checker.check_again()

    def extra_figures(self, timing: Timing) -> ExtraFigures:
        sent = self._timer.bytes_sent(self._workload(), self._engine)
        return ExtraFigures(distributed=self._timer.distributed_record(self._engine, timing, sent))

    def _describe(self) -> Description:
        dtype = self._settings.cell.dtype
        sizes = self._checker.timed.sizes
        outputs = self._checker.outputs
        return Description(
            inputs={
                slot.name: f"{slot.dtype or dtype}{list(slot.shape(sizes))}"
                for slot in self._function.arguments.slots
            },
            outputs={name: f"{info.dtype}{list(info.shape)}" for name, info in outputs.items()},
            arguments=plain_arguments.describe(self._call.args, self._call.kwargs),
            parameters=self._call.parameters,
            versions=frameworks.distributed(self._settings.cell.framework).versions(),
        )

    def _workload(self) -> Workload:
        size = batches.bytes_of(self._adapter, self._tensors.values())
        most_calls = batches.most_calls_with_own_tensors(size)
        if self._settings.cell.phase == "backward":
            return Workload(self._backward_passes, most_calls)
        if self._checker.overwritten and not self.reuses_buffers:
            return Workload(self._on_copies, most_calls)
        return Workload(self._repeated)

    @contextmanager
    def _repeated(self, calls: int) -> Iterator[Callable[[], object]]:
        args, kwargs = self._function.arguments.fill(self._tensors)
        for name in self._checker.overwritten:
            self._tensors[name][...] = self._first_values[name]
        with self._adapter.no_gradients():
            yield batches.repeated(self._call.fn, calls, args, kwargs)

    @contextmanager
    def _on_copies(self, calls: int) -> Iterator[Callable[[], object]]:
        with self._adapter.no_gradients():
            arguments = []
            for _ in range(calls):
                copies = {name: self._adapter.copy(one) for name, one in self._tensors.items()}
                arguments.append(self._function.arguments.fill(copies))
            yield batches.one_after_another(self._call.fn, arguments)

    @contextmanager
    def _backward_passes(self, calls: int) -> Iterator[Callable[[], object]]:
        tapes = [self._function.record(self._tensors) for _ in range(calls)]
        example = self._checker.timed
        yield batches.backward_passes(
            [(tape.gradients, self._function.upstream(tape, example)) for tape in tapes]
        )
