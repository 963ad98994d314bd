"""What a kind of benchmark gives to the lifecycle. Each kind is a module of `subjects`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from pytest_dlbench.benchmark.rivals import Rivals
from pytest_dlbench.benchmark.settings import BenchmarkSettings
from pytest_dlbench.results.records import Check, Decoding, Distributed, LayerTime, Timing, Training
from pytest_dlbench.timing import Workload

if TYPE_CHECKING:
    from pytest_dlbench.benchmark.calls.repeated_calls import RepeatedCalls
    from pytest_dlbench.benchmark.ranks.timer import RankTimer
    from pytest_dlbench.benchmark.ranks.world import Ranks


@dataclass(frozen=True)
class Description:
    """A subject's part of its `Identity`, with its parameters and any more libraries' versions."""

    inputs: dict[str, str]
    outputs: dict[str, str]
    model: str | None = None
    recipe: dict[str, str | float | None] | None = None
    scheme: str | None = None
    arguments: dict[str, str] | None = None
    parameters: int | None = None
    versions: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Work:
    """What one call does, as far as that is known.

    Attributes:
        on_one_device: What one device does for each FLOP and byte that is counted. None if a link
            between devices is the limit, which has no measured ceiling.
        in_8_bits: Whether its products are of 8-bit numbers, for which there is none either.
    """

    items: float | None = None
    flops: float | None = None
    bytes: float | None = None
    on_one_device: float | None = 1.0
    in_8_bits: bool = False


@dataclass(frozen=True)
class TimedCode:
    """One implementation, ready to be timed.

    Attributes:
        name: What its function or module is called.
        repeated_calls: Only a user's callable has one.
        check: Its own, if it was checked apart from the others.
        parameters: How many trainable values a callable has.
    """

    workload: Workload
    name: str | None = None
    peak_memory: Callable[[], int | None] = lambda: None
    repeated_calls: RepeatedCalls | None = None
    check: Check | None = None
    parameters: int | None = None


@dataclass(frozen=True)
class Workloads:
    """What to time: the subject's own code, in alternation with its rivals.

    Attributes:
        first_call: The seconds that the subject's first call took.
        rivals: By name, those that have passed their check.
        race: Has all of the rivals, and takes out any that fails later.
        usual_cache: On a GPU, the state of the cache unless another is asked for. With "cold" the
            launches are hidden too, as suits a single layer.
        rank_timer: On ranks, the timer that they share.
    """

    own: TimedCode
    first_call: float
    work: Work
    rivals: Mapping[str, TimedCode] = field(default_factory=dict)
    race: Rivals | None = None
    percentiles: bool = False
    usual_cache: str | None = None
    rank_timer: RankTimer | None = None


@dataclass(frozen=True)
class ExtraFigures:
    """What only some kinds of benchmark measure."""

    training: Training | None = None
    distributed: Distributed | None = None
    decoding: Decoding | None = None


class CheckedSubject(ABC):
    """A subject that has passed its check, or that opted out and has None for `check`."""

    check: Check | None
    description: Description

    @abstractmethod
    def workloads(self) -> Workloads:
        """Check any rivals, and set everything up for timing."""

    @abstractmethod
    def check_again(self) -> None:
        """After timing, for the rivals too."""

    def layer_times(self) -> list[LayerTime] | None:
        """None if it has no layers."""
        return None

    def extra_figures(self, timing: Timing) -> ExtraFigures:
        """Measured last of all."""
        return ExtraFigures()


class Subject(ABC):
    """What a test handed over to be benchmarked. Nothing has been built or run yet."""

    ranks: Ranks | None = None

    @property
    def has_rival(self) -> bool:
        return False

    @abstractmethod
    def adjusted(self, settings: BenchmarkSettings) -> BenchmarkSettings:
        """The settings to run with. It refuses those that this kind of benchmark cannot honour."""

    @abstractmethod
    def checked(self, settings: BenchmarkSettings, cleanup: ExitStack) -> CheckedSubject:
        """Make the first calls, and check them. What is borrowed is handed back by `cleanup`."""
