"""A function that every rank calls, as a benchmark."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import repeat

from pytest_dlbench import frameworks
from pytest_dlbench.adapter import SupportsAutograd, supports
from pytest_dlbench.benchmark import memory_limits, process_state
from pytest_dlbench.benchmark.benchmark import Benchmark
from pytest_dlbench.benchmark.call import Call
from pytest_dlbench.benchmark.calls import plain_arguments
from pytest_dlbench.benchmark.ranks.timer import Lockstep, described
from pytest_dlbench.benchmark.ranks.world import Ranks
from pytest_dlbench.checks.examples import Example
from pytest_dlbench.checks.ranks.function import FunctionCheck
from pytest_dlbench.errors import CannotRun, DlbenchError
from pytest_dlbench.results.records import Identity, Result
from pytest_dlbench.timing import Workload

_BATCH_BYTES, _BATCH_CALLS = 2**22, 256
_UNUSED = {"rival": None, "order": 1, "recipe": None, "percentiles": False, "model": None}


@dataclass(frozen=True)
class Extras:
    """What a collective adds to a plain function.

    Attributes:
        reuses: Its speed does not depend on its values, so a sample's calls work on one buffer.
        sizes: Further ones to check.
        measure: Given the timer and the median, more fields for the record.
    """

    name: str | None = None
    reuses: bool = False
    sizes: Sequence[int] = ()
    measure: Callable[[Lockstep, float], dict[str, object]] = field(default=lambda *_: {})


class _Timed:
    def __init__(
        self, benchmark: Benchmark, check: FunctionCheck, call: Call, reuses: bool
    ) -> None:
        self._adapter, self._check, self._fn = benchmark.adapter, check, call.fn
        self._backward, self._reuses = benchmark.cell.phase == "backward", reuses
        self._tensors = check.staged(check.timed)
        self._first = check.staged(check.timed) if check.overwritten else {}

    def workload(self) -> Workload:
        if not (self._backward or (self._check.overwritten and not self._reuses)):
            return Workload(self._repeated)
        each = sum(self._adapter.describe(tensor).nbytes for tensor in self._tensors.values())
        calls = max(1, min(_BATCH_CALLS, _BATCH_BYTES // max(each, 1)))
        return Workload(self._backward_passes if self._backward else self._on_copies, calls)

    def refilled(self, example: Example, rank: int) -> dict[str, object]:
        arrays = self._check.drawn(example, rank)
        return {name: self._adapter.refill(t, arrays[name]) for name, t in self._tensors.items()}

    @contextmanager
    def _repeated(self, calls: int) -> Iterator[Callable[[], object]]:
        fn, (args, kwargs) = self._fn, self._check.arguments.fill(self._tensors)
        for name in self._check.overwritten:
            self._tensors[name][...] = self._first[name]

        def run() -> object:
            for _ in repeat(None, calls - 1):
                fn(*args, **kwargs)
            return fn(*args, **kwargs)

        with self._adapter.no_gradients():
            yield run

    @contextmanager
    def _on_copies(self, calls: int) -> Iterator[Callable[[], object]]:
        fn, copy, fill = self._fn, self._adapter.copy, self._check.arguments.fill
        with self._adapter.no_gradients():
            prepared = [fill({n: copy(t) for n, t in self._tensors.items()}) for _ in range(calls)]
            yield lambda: [fn(*args, **kwargs) for args, kwargs in prepared]

    @contextmanager
    def _backward_passes(self, calls: int) -> Iterator[Callable[[], object]]:
        tapes = [self._check.recorded(self._tensors) for _ in range(calls)]
        prepared = [(tape, self._check.upstream(tape, self._check.timed)) for tape in tapes]
        yield lambda: [tape.gradients(upstream) for tape, upstream in prepared]


def run(benchmark: Benchmark, ranks: Ranks, call: Call, extras: Extras | None = None) -> Result:
    adapter, cell, extras = benchmark.adapter, benchmark.cell, extras or Extras()
    engine = ranks.communicator.name
    for keyword, default in _UNUSED.items():
        if getattr(call, keyword) != default:
            raise DlbenchError(f"{keyword}= does not apply to a function on ranks.")
    if cell.phase == "train" or not callable(call.fn) or cell.mode:
        raise DlbenchError("On ranks, dlbench takes a function. Train with dlbench.scheme.")
    # gloo's page faults on its own buffers are a tenth of a large all-reduce, and users pay them.
    benchmark = replace(benchmark, settings=replace(benchmark.settings, pin_allocator=False))
    benchmark.prepare(None)
    with process_state.process(
        adapter, replace(cell, device=ranks.device), benchmark.settings.threads
    ):
        gradients = "backward" in benchmark.phases and supports(adapter, SupportsAutograd)
        check = FunctionCheck(adapter, cell, ranks, call, benchmark.seed, gradients, extras.sizes)
        memory_limits.require_for_arguments(check.arguments, call.check)
        if cell.phase == "backward" and not check.sources:
            raise CannotRun("it has no gradient, so there is no backward pass to time")
        benchmark.progress("checking")
        checked = check.verify() if call.check else None
        if not checked:
            check.call_once(check.timed, check.staged(check.timed))
        sizes, words = check.timed.sizes, (cell.framework, cell.device, cell.precision, cell.phase)
        inputs = {
            s.name: f"{s.dtype or cell.dtype}{list(s.shape(sizes))}" for s in check.arguments.slots
        }
        identity = Identity(*words, inputs, check.outputs, benchmark.size)
        plain = plain_arguments.describe(call.args, call.kwargs)
        identity = replace(identity, ranks=ranks.size, scheme=extras.name, arguments=plain)
        versions = benchmark.versions | frameworks.distributed(cell.framework).versions()
        if not benchmark.timed:
            return Result(identity, versions, checked, None)
        timed, timer = _Timed(benchmark, check, call, extras.reuses), Lockstep(benchmark, ranks)
        work = {name: amount for name, amount in call.work(cell.phase).items() if amount}
        timing = timer.take([timed.workload()], check.first_call, **work)  # type: ignore[arg-type]
        sent = timer.bytes_sent(timed.workload(), engine)
        measured = extras.measure(timer, timing.median.value)
        if checked:
            example = replace(check.timed, seed=benchmark.seed + 99)
            check.judge(example, timed.refilled(example, ranks.rank), "after timing")
        record = described(ranks, engine, timing.conditions.threads, bytes_sent=sent, **measured)
        return Result(identity, versions, checked, timing, distributed=record)
