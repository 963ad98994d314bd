"""The answers of a large kernel's first calls, which stay on the device."""

from collections.abc import Iterator

import numpy as np

from pytest_dlbench.adapter import FLOATS, Array
from pytest_dlbench.checks.case import Case
from pytest_dlbench.checks.device_measures import DeviceMeasures
from pytest_dlbench.checks.digests import digest_of
from pytest_dlbench.checks.first_call import FirstCalls
from pytest_dlbench.checks.kernel.example_checker import ExampleSummary


class FirstAnswers:
    """Reads them a piece at a time, so that a later process can recognise them."""

    def __init__(self, case: Case, first: FirstCalls, measures: DeviceMeasures) -> None:
        self._measures = measures
        self._adapter = case.adapter
        self._answers = {
            (phase, name): answer
            for phase, outcome in first.outcomes.items()
            for name, answer in first.request(case.timed, phase).tensors(outcome).items()
        }

    def digest(self) -> str:
        return digest_of("first calls", self._pieces())

    def as_recognised(self) -> ExampleSummary:
        """They are right, so their sizes are the truth's. Those set some later tolerances."""
        adapter = self._adapter
        sizes = {
            key: self._measures.magnitude(answer).size
            for key, answer in self._answers.items()
            if adapter.is_tensor(answer) and adapter.describe(answer).dtype in FLOATS
        }
        return ExampleSummary(sizes={key: size for key, size in sizes.items() if np.isfinite(size)})

    def _pieces(self) -> Iterator[tuple[str, Array]]:
        for key in sorted(self._answers):
            answer = self._answers[key]
            if self._adapter.is_tensor(answer):
                name = f"{key} {tuple(answer.shape)}"
                yield from ((name, piece) for piece in self._measures.on_host(answer))
            else:
                yield str(key), answer
