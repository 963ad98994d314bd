"""A language model's prefill or decode step as something that the timing engine can run."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

import numpy as np

from pytest_dlbench.benchmark import batches
from pytest_dlbench.benchmark.calls.unseen import UnseenArguments
from pytest_dlbench.benchmark.calls.workloads import packed_bytes
from pytest_dlbench.checks import DecodingChecker
from pytest_dlbench.timing import Workload


class TimedDecoding:
    """Each call is timed alone, since the cache is put back before it."""

    def __init__(self, checker: DecodingChecker) -> None:
        self._checker = checker
        self.case = checker.model.case
        self.staged = self.case.stage_timed_values()
        self.output_bytes = checker.logits.nbytes
        # With no seed, since a cache of answers may have met an earlier test's tokens.
        self._rng = np.random.default_rng()

    def load(self) -> None:
        self._staged_call = self._checker.stage_for_timing()

    def workload(self, unseen: UnseenArguments | None = None) -> Workload:
        """`unseen` has no tokens to decode, so new ones are drawn here."""
        return Workload(partial(self._one_call, unseen is not None), max_calls=1)

    def peak_memory(self, workload: Workload) -> int | None:
        """The weights and the cache that a call starts from, plus the most that it adds."""
        adapter = self.case.adapter
        held = batches.bytes_of(adapter, (one.tensor for _, one in self.case.kernel.variables))
        held += packed_bytes(self.case)
        # Putting the cache back may copy it, which is no part of a call.
        with workload.batch(1) as call:
            held += self._checker.run.cache.nbytes()
            call_alone = Workload(lambda _: nullcontext(call))
            return batches.peak_memory(adapter, self.case.cell.device, held, call_alone)

    @contextmanager
    def _one_call(self, on_new_tokens: bool, calls: int) -> Iterator[Callable[[], object]]:
        checker = self._checker
        with self.case.adapter.no_gradients():
            self._staged_call.put_back()
            if on_new_tokens:
                yield checker.run.call_for(checker.prompts.redrawn(self._rng), checker.phase)
            else:
                yield self._staged_call.call
