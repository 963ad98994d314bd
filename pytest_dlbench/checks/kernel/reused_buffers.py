"""New values in buffers that a kernel has used before. This catches stale caches and state."""

from contextlib import suppress

from pytest_dlbench.adapter import is_out_of_memory
from pytest_dlbench.checks import examples, segments
from pytest_dlbench.checks.arguments import Sizes, Slot
from pytest_dlbench.checks.call_errors import raised
from pytest_dlbench.checks.examples import Example
from pytest_dlbench.checks.failure_message import FailureReporter
from pytest_dlbench.checks.faults import Discard, Fault
from pytest_dlbench.checks.implementation import StagedTensors
from pytest_dlbench.checks.kernel.comparison import compare
from pytest_dlbench.checks.kernel.example_checker import ExampleChecker
from pytest_dlbench.checks.kernel.example_log import ExampleLog
from pytest_dlbench.checks.kernel.expectation import Expectation
from pytest_dlbench.checks.numpy_state import own_numpy
from pytest_dlbench.checks.precision import rounded
from pytest_dlbench.checks.request import Request, Values

# Nothing is known of a given tensor's domain. Scaling down leaves most domains intact.
GIVEN_TENSOR_SCALE = 0.75


class ReusedBuffers:
    """Works out the right answer for new values when it is created, and tries them later."""

    def __init__(
        self,
        checker: ExampleChecker,
        phase: str,
        sizes: Sizes,
        log: ExampleLog,
        reporter: FailureReporter,
    ) -> None:
        self._checker = checker
        self._case = checker.case
        self._phase = phase
        self._log = log
        self._reporter = reporter
        uneven = dict.fromkeys(examples.offsets_of(self._case.arguments), segments.UNEVEN)
        self._preferred = Example(sizes, checker.seed + 1, examples.OFFSET, segments=uneven)
        # For a kernel that has no answer to values with an offset.
        self._fallback = Example(sizes, checker.seed + 1, examples.PLAIN)
        self._prepared: tuple[Request, Expectation] | None = None
        with own_numpy(), suppress(Discard):
            self._prepared = self._expect(self._preferred)

    def require(self, staged: StagedTensors, when: str = "") -> None:
        """As `compare`, but it is a failure too if nothing could be compared."""
        if not self.compare(staged, when):
            why = f"with new values, {self._log.discards[-1]}"
            self._reporter.give_up(why, "Narrow the range of the inputs")

    def compare(self, staged: StagedTensors, when: str) -> bool:
        """Returns False if no new values have a right answer."""
        for example in (self._preferred, self._fallback):
            try:
                with own_numpy():
                    self._compare_on(example, staged)
                return True
            except Fault as fault:
                self._reporter.fail(fault, example, when)
            except Discard as discard:
                self._log.discards.append(str(discard))
            except Exception as error:
                if is_out_of_memory(self._case.adapter, error):
                    raise
                if example is self._fallback:
                    self._reporter.fail(raised(error, "forward"), example, when)
        return False

    def _compare_on(self, example: Example, staged: StagedTensors) -> None:
        request, expectation = self._prepared or self._expect(example)
        self._prepared = None
        kernel = self._case.kernel
        kernel.refill(staged, expectation.values)
        try:
            compare(expectation, kernel.execute(staged, request))
        except Fault as fault:
            self._checker.confirm(fault, example)

    def _expect(self, example: Example) -> tuple[Request, Expectation]:
        request = self._checker.first.timed_request(example, self._phase)
        return request, self._checker.expectation(self._new_values(example), request, self._phase)

    def _new_values(self, example: Example) -> Values:
        values = dict(self._checker.values(example))
        if example is self._preferred:
            for slot in self._scaled_slots():
                scaled = values[slot.name] * GIVEN_TENSOR_SCALE
                values[slot.name] = rounded(scaled, slot.dtype or self._case.cell.dtype)
        return values

    def _scaled_slots(self) -> list[Slot]:
        """Given tensors are scaled only if no drawn ones make the values new."""
        floats = [slot for slot in self._case.arguments.slots if slot.floating]
        if any(slot.spec for slot in floats):
            return []
        return [slot for slot in floats if not slot.is_derived]
