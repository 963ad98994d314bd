"""The check of a model in a framework that runs whole graphs, with no float64 and no gradients."""

from functools import partial

from pytest_dlbench.checks import examples
from pytest_dlbench.checks.call_errors import explaining
from pytest_dlbench.checks.closeness import Tensors, require_close
from pytest_dlbench.checks.faults import Discard
from pytest_dlbench.checks.model.base import BaseModelChecker, Comparison
from pytest_dlbench.checks.precision import FORMATS
from pytest_dlbench.checks.request import Request, Values
from pytest_dlbench.results.records import Check

# The outputs carry the rounding of every layer. Independent errors add as a square root, so this
# many times one operator's tolerance allows for 64 of them.
_GRAPH_MARGIN = 8


class WholeGraphChecker(BaseModelChecker):
    """Compares a graph's outputs with a NumPy reference."""

    def check(self) -> Check:
        self._require_first_order()
        self._settings.progress("checking the outputs")
        example = self._survey.example
        given = self.case.values(example)
        request = self.first.request(example, "forward")
        with self._comparing(example), explaining(self.case, "forward"):
            self._compare(given, request, self.case.kernel.run(given, request).outputs)
        return self._record(against=[], regimes=[example.regime, examples.PLAIN])

    def _comparison_for(
        self, given: Values, request: Request, checked: Tensors | None = None
    ) -> Comparison:
        return partial(self._compare, given, request)

    def _compare(self, given: Values, request: Request, got: Tensors) -> None:
        if self._reference is None:
            raise Discard("it has no reference, and no wider precision to be compared with")
        truth = self._reference.truth_for(got, given, request)
        floor = FORMATS[self.first.precision].floor * _GRAPH_MARGIN
        require_close(got, truth, max(floor, self.case.tolerance), "against the reference ")
        self._example_count += 1
