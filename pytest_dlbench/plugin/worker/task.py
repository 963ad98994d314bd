"""What a worker's parent wants from the test that is running. Absent outside a worker."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from pytest_dlbench.benchmark.profiles.rounds import ProfileOrder
    from pytest_dlbench.benchmark.ranks.world import World
    from pytest_dlbench.timing import KnownBehaviour, NextTurn
    from pytest_dlbench.workers.messages import CallDescription


@dataclass
class TaskDetails:
    """What a test tells the parent, beyond its reports.

    Attributes:
        call: What it gave to dlbench, if this is a gate.
        on_todays_inputs: It was given today's inputs in place of its own.
        lacks_dependency: It failed for want of a file or a module.
        profile: Its `SideProfile` as JSON, if it was to take one.
    """

    call: CallDescription | None = None
    on_todays_inputs: bool = False
    lacks_dependency: bool = False
    out_of_memory: bool = False
    profile: str | None = None

    def note_error(self, error: BaseException | None) -> None:
        self.lacks_dependency |= lacks_dependency(error)


def lacks_dependency(error: BaseException | None) -> bool:
    """Whether an error, or one that caused it, comes from a missing file or module."""
    while error is not None:
        if isinstance(error, OSError | ImportError):
            return True
        error = error.__cause__
    return False


@dataclass(frozen=True)
class WorkerTask:
    """How to run one test. The defaults are those of a test that runs in no worker.

    Attributes:
        full_check: Without it, only the timed shape is checked.
        digests: Of the answers with which the test has passed in earlier workers.
        is_first_process: It also measures what is needed only once, such as rivals and energy.
        next_turn, turn: If it is to take turns, how to wait for one, and its length in seconds.
        known: What an earlier process of this side found out about the workload.
        profile: Set if it is to be profiled in its turns, and not timed.
        is_outside_tests: In a gate: whether a file is this side's own, and no test file.
        changed_files: Which of the test's file and its conftest.py files differ between the sides.
        todays_call: On the baseline's side, what today's test gave to dlbench.
        renamed: Today's test has another id, so the two may have nothing to do with each other.
    """

    full_check: bool = True
    digests: list[str] | None = None
    is_first_process: bool = True
    next_turn: NextTurn | None = None
    turn: float | None = None
    known: KnownBehaviour | None = None
    profile: ProfileOrder | None = None
    is_outside_tests: Callable[[str], bool] | None = None
    changed_files: Collection[Path] = ()
    todays_call: CallDescription | None = None
    renamed: bool = False
    details: TaskDetails = field(default_factory=TaskDetails)


WORKER_TASK = pytest.StashKey[WorkerTask]()
# In a process that is one of several ranks.
WORLD: pytest.StashKey[World] = pytest.StashKey()
# Tells whoever keeps the deadline that a long test has not hung.
HEARTBEAT = pytest.StashKey[Callable[[str], None]]()
