"""How one benchmark is to be run."""

from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field, replace
from pathlib import Path

from pytest_dlbench.adapter import Adapter
from pytest_dlbench.benchmark.profiles.rounds import ProfileOrder
from pytest_dlbench.checks import AnswerDigests
from pytest_dlbench.errors import DlbenchError, Failure
from pytest_dlbench.results.records import Check
from pytest_dlbench.settings import Cell, TimingSettings
from pytest_dlbench.timing import KnownBehaviour, NextTurn


@dataclass(frozen=True)
class PassedCheck:
    """What a test's first phase leaves for its others, with each pass's first call in seconds.

    `covers_other_phases` is False if only this phase's answers were recognised.
    """

    check: Check | None
    first_calls: dict[str, float]
    covers_other_phases: bool = True


SharedChecks = dict[Hashable, PassedCheck | Failure]


@dataclass(frozen=True)
class BenchmarkSettings:
    """What the options, the marker and a parent process ask of one benchmark.

    Attributes:
        phases: All that the test declares. They are checked together, whichever one is timed.
        timed: False to check only.
        shared_checks: The outcomes of checks, which the phases of one test have in common. None if
            this call stands for all of them.
        next_turn: Set when sampling takes turns with another process.
        known: What an earlier process of the same code found out. It is not looked for again.
        needs_memory: Whether to measure memory even so, as a gate with a limit on it needs.
        layers: Whether to time each layer too.
        trace: Where to save a profile of one call.
        profile: Set when the code has been checked and timed elsewhere, and is only to be profiled.
        is_first_process: False in a test's further processes, which measure nothing but its time.
        full_check: False in those too. They check the timed shape alone.
        digests: Of the answers that have passed in the test's earlier processes, and in this one.
        driver_device: The GPU as the driver numbers it, where the framework has another number.
    """

    adapter: Adapter
    cell: Cell
    phases: Collection[str]
    seed: int
    timing: TimingSettings = field(default_factory=TimingSettings)
    timed: bool = True
    shared_checks: SharedChecks | None = field(default_factory=dict)
    min_speedup: float | None = None
    size: str | None = None
    offered_threads: int | None = None
    progress: Callable[[str], None] = lambda text: None
    next_turn: NextTurn | None = None
    known: KnownBehaviour | None = None
    needs_memory: bool = True
    layers: bool = False
    trace: Path | None = None
    profile: ProfileOrder | None = None
    is_first_process: bool = True
    full_check: bool = True
    digests: AnswerDigests = field(default_factory=AnswerDigests)
    driver_device: str | None = None

    @property
    def gpu(self) -> str | None:
        """The GPU as the driver numbers it, or None for the CPU."""
        if self.cell.device == "cpu":
            return None
        return self.driver_device or self.cell.device

    def in_usual_mode(self) -> "BenchmarkSettings":
        """In the framework's usual mode, unless the test has one."""
        mode = self.cell.mode or self.adapter.usual_mode
        return replace(self, cell=replace(self.cell, mode=mode))

    def require_train_phase(self, method: str) -> None:
        if self.cell.phase != "train":
            raise DlbenchError(
                f'dlbench.{method} needs @pytest.mark.dlbench(phases="train") on its test.'
            )
