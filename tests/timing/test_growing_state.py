"""Which growing containers are state, by a clock that only calls advance."""

import numpy as np
import pytest

from pytest_dlbench.timing.growing_state import GrowingContainer, read_and_growing


class Code:
    """Each call adds an entry, and then does `use` with them all."""

    def __init__(self, use, seconds=0.01, entry_bytes=16):
        self.use, self.seconds, self.entry_bytes = use, seconds, entry_bytes
        self.entries, self.calls = [np.ones(2)], 0

    def call(self):
        self.calls += 1
        self.entries = [*self.entries, np.ones(2)]
        self.use(self.entries)

    def verdict(self):
        return read_and_growing(
            lambda: {"past": GrowingContainer(self.entries, 0, self.entry_bytes)},
            self.call,
            lambda: self.calls * self.seconds,
        )


def trimmed(entries):
    del entries[:-200]
    sum(entries)


def emptied(entries):
    sum(entries)
    if len(entries) == 150:
        entries.clear()


@pytest.mark.parametrize(
    ("use", "names"),
    [
        (sum, ["past"]),
        (np.concatenate, ["past"]),
        (len, []),
        (lambda entries: sum(entries[:4] + entries[-200:]), []),
        (trimmed, []),
        (emptied, []),
    ],
    ids=["summed", "joined", "leak", "first and recent", "trimmed", "emptied"],
)
def test_only_a_history_that_is_read_whole_is_state(use, names):
    code = Code(use)
    assert code.verdict() == names
    assert all(isinstance(entry, np.ndarray) for entry in code.entries)


def test_a_dict_by_step_is_a_history():
    past = {0: np.ones(2)}

    def call():
        past[len(past)] = sum(past.values()) * 0

    assert read_and_growing(
        lambda: {"past": GrowingContainer(past, 0, 16)}, call, past.__len__
    ) == ["past"]


@pytest.mark.parametrize(
    ("seconds", "entry_bytes", "calls"), [(1.0, 16, 6), (0.0, 25_600_000, 9), (0.0, 16, 8191)]
)
def test_watching_is_bounded_in_time_bytes_and_entries(seconds, entry_bytes, calls):
    code = Code(len, seconds, entry_bytes)
    assert code.verdict() == []
    assert code.calls == calls + 1  # One more shows that the old entry is not read.
