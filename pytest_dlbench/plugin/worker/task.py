"""What a worker's parent wants from the test that is running. Absent outside a worker."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from pytest_dlbench.benchmark.ranks.world import World
    from pytest_dlbench.timing import NextTurn


@dataclass
class TaskDetails:
    """What a test tells the parent, beyond its reports.

    Attributes:
        call: What it gave to dlbench, as `todays_inputs` describes it.
        other_inputs: It was given today's inputs in place of its own.
        lacks: It failed for want of a file or a module.
    """

    call: dict[str, Any] | None = None
    other_inputs: bool = False
    lacks: bool = False
    out_of_memory: bool = False

    def note_error(self, error: BaseException | None) -> None:
        while error is not None:
            self.lacks |= isinstance(error, OSError | ImportError)
            error = error.__cause__


@dataclass(frozen=True)
class WorkerTask:
    """How to run one test.

    Attributes:
        full_check: Without it, a kernel is checked at the timed shape alone.
        is_outside_tests: In a gate: whether a file is this side's own, and no test file.
        test_file_changed: Whether the test's file, or a conftest.py, differs between the sides.
        todays_call: On the baseline's side, what today's test gave to dlbench.
        renamed: Today's test has another id, so the two may have nothing to do with each other.
    """

    full_check: bool = True
    is_first_process: bool = True
    next_turn: NextTurn | None = None
    turn: float | None = None
    is_outside_tests: Callable[[str], bool] | None = None
    test_file_changed: bool = False
    todays_call: dict[str, Any] | None = None
    renamed: bool = False
    details: TaskDetails = field(default_factory=TaskDetails)


WORKER_TASK = pytest.StashKey[WorkerTask]()
# In a process that is one of several ranks.
WORLD: pytest.StashKey[World] = pytest.StashKey()
# Tells whoever keeps the deadline that a long test has not hung.
HEARTBEAT = pytest.StashKey[Callable[[str], None]]()
