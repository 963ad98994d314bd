"""One benchmark in one cell of the matrix."""

from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

from pytest_dlbench.adapter import Adapter
from pytest_dlbench.checks.case import Case
from pytest_dlbench.checks.gate import Gate
from pytest_dlbench.errors import CannotRun, CheckFailed, DlbenchError
from pytest_dlbench.records import Check, Failure, Identity, Result, Timing
from pytest_dlbench.runner import from_zoo, loan, stopwatch
from pytest_dlbench.runner.call import Call
from pytest_dlbench.runner.workloads import Timed
from pytest_dlbench.settings import Cell, TimingSettings
from pytest_dlbench.timing import allocator
from pytest_dlbench.timing.engine import NextTurn
from pytest_dlbench.zoo import Layer


@dataclass(frozen=True)
class Passed:
    """What a test's first phase leaves for its others."""

    check: Check | None
    first_calls: dict[str, float]


@dataclass(frozen=True)
class Benchmark:
    """Attributes:
    phases: All that the test declares. They are checked together, whichever one is timed.
    timed: False to check only.
    shared: Outcomes of checks, which the phases of one test have in common.
        next_turn: Set when sampling takes turns with another process.
    """

    adapter: Adapter
    cell: Cell
    phases: Collection[str]
    seed: int
    settings: TimingSettings
    timed: bool
    shared: dict[Hashable, Passed | Failure]
    min_speedup: float | None = None
    size: str | None = None
    progress: Callable[[str], None] = lambda text: None
    next_turn: NextTurn | None = None

    def run(self, asked: Call) -> Result:
        if self.min_speedup and asked.rival is None:
            raise DlbenchError(
                "The marker sets min_speedup, so dlbench needs rival= to race against."
            )
        if self.timed and self.settings.pin_allocator:
            allocator.pin()
        with loan.process(self.adapter, self.cell, self.settings.threads), ExitStack() as loans:
            call = (
                from_zoo.native_call(self.adapter, asked) if isinstance(asked.fn, Layer) else asked
            )
            case = loans.enter_context(loan.case(self.adapter, self.cell, call, call.fn))
            key = _fingerprint(asked, case)
            earlier = self.shared.get(key)
            if isinstance(earlier, Failure):
                raise CheckFailed(earlier)
            with self._sharing_failure(key):
                phases = [self.cell.phase] if earlier else self.phases
                gate = Gate(case, call.reference, phases, self.seed, call.output_dtype)
                passed = self.shared[key] = earlier or self._verify(gate, call)
            if self.cell.phase not in passed.first_calls:
                raise CannotRun("it has no gradient, so there is no backward pass to time")
            result = Result(self._identity(gate), self.adapter.versions(), passed.check, None)
            if not self.timed:
                return result
            if isinstance(asked.fn, Layer) and call.bytes is None:
                outputs = sum(info.nbytes for info in gate.first.infos.values())
                element = 4 if self.cell.dtype == "fp32" else 2
                call = replace(call, bytes=from_zoo.least_traffic(asked, element, outputs))
            gates = [gate, *([self._rival(case, call, loans)] if call.rival else [])]
            with self._sharing_failure(key):
                return replace(result, timing=self._time(gates, call, passed))

    def _verify(self, gate: Gate, call: Call) -> Passed:
        if not call.check:
            return Passed(None, gate.first.seconds)
        check = gate.verify(call.order, self.progress)
        # The timed phase gets this after its timing. A wrong gradient has to fail the others too.
        for phase in gate.first.phases:
            if not self.timed or (phase == "backward" and self.cell.phase != phase):
                gate.recheck_untimed(phase)
        return Passed(check, gate.first.seconds)

    def _rival(self, ours: Case, call: Call, loans: ExitStack) -> Gate:
        assert call.rival is not None
        ours.put_back()
        case = loans.enter_context(loan.case(self.adapter, self.cell, call, call.rival))
        with _blaming_the_rival():
            gate = Gate(
                case, call.reference or call.fn, [self.cell.phase], self.seed, call.output_dtype
            )
            if call.check:
                gate.verify(drawn=False)
        if self.cell.phase not in gate.first.seconds:
            raise DlbenchError(
                "The rival has no gradient. Declare phases=['forward'], or use another."
            )
        return gate

    def _time(self, gates: list[Gate], call: Call, passed: Passed) -> Timing:
        phase = self.cell.phase
        rechecks = [gate.prepare_recheck(phase) for gate in gates] if call.check else []
        timed = [Timed(gate, phase) for gate in gates]
        timing = stopwatch.take(
            gates[0],
            timed,
            self.settings,
            first_call=passed.first_calls[phase],
            work=call.work(phase),
            rival_name=getattr(call.rival, "__name__", type(call.rival).__name__),
            min_speedup=self.min_speedup,
            progress=self.progress,
            next_turn=self.next_turn,
        )
        self.progress("checking again")
        if rechecks:
            rechecks[0](timed[0].staged)
        if rechecks[1:]:
            with _blaming_the_rival():
                rechecks[1](timed[1].staged)
        return timing

    @contextmanager
    def _sharing_failure(self, key: Hashable) -> Iterator[None]:
        try:
            yield
        except CheckFailed as failed:
            self.shared[key] = failed.failure
            raise

    def _identity(self, gate: Gate) -> Identity:
        cell, case = self.cell, gate.case
        inputs = {
            slot.name: f"{slot.dtype or cell.dtype}{list(slot.shape(case.timed.sizes))}"
            + (f" strides {list(slot.strides)}" if slot.strides else "")
            + (f" {slot.layout}" if slot.layout != "contiguous" else "")
            for slot in case.arguments.slots
        }
        outputs = {
            name: f"{info.dtype}{list(info.shape)}" for name, info in gate.first.infos.items()
        }
        return Identity(
            cell.framework, cell.device, cell.precision, cell.phase, inputs, outputs, self.size
        )


@contextmanager
def _blaming_the_rival() -> Iterator[None]:
    try:
        yield
    except CheckFailed as failed:
        message = f"The rival does not compute the same thing: {failed.failure.message}"
        raise CheckFailed(replace(failed.failure, message=message)) from failed.__cause__


def _fingerprint(call: Call, case: Case) -> Hashable:
    """Phases share a check only if the test made the same call in each."""

    def code(fn: Any) -> object:
        return getattr(fn, "__code__", None) or getattr(fn, "__qualname__", None) or type(fn)

    slots = tuple((slot.name, slot.dims, slot.dtype, slot.spec) for slot in case.arguments.slots)
    variables = tuple((name, array.shape) for name, array in case.initial.items())
    simple = tuple(c for c in case.arguments.constants.values() if isinstance(c, int | float | str))
    return code(call.fn), code(call.reference), slots, variables, simple, call.check, call.order
