"""A run that torchrun or mpiexec started: every rank is a pytest, and the first one reports."""

import os
import sys
import threading
import time
from collections.abc import Callable, Generator, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

import pytest

from pytest_dlbench import frameworks
from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.plugin import options, pytest_benchmark_internals, pytest_internals
from pytest_dlbench.plugin.items import VARIANT
from pytest_dlbench.plugin.reports import SKIP_PREFIX
from pytest_dlbench.plugin.worker.task import HEARTBEAT, WORLD
from pytest_dlbench.workers.parent_link import main_stack
from pytest_dlbench.workers.ranks.launchers import Launcher
from pytest_dlbench.workers.ranks.layout import SECONDS_TO_START

if TYPE_CHECKING:
    from pytest_dlbench.benchmark.ranks.world import World

# The label of the meeting at which the ranks compare their outcomes.
_END_OF_TEST = "the end of the test"
# For a rank that has failed to hear from the others, before it ends the job.
_GRACE_SECONDS = 10.0


class _Ending(NamedTuple):
    """How a test ended on one rank, with the text of its failure or skip."""

    outcome: str
    text: str


class _OwnDeadline:
    """Ends this process once it is overdue. No supervisor watches a launcher's ranks."""

    def __init__(self, rank: int, timeout: float) -> None:
        self._rank = rank
        self._timeout = timeout
        self._due: float | None = None
        self._explanation = ""
        self._stderr = os.dup(2)

    @property
    def is_set(self) -> bool:
        return self._due is not None

    def start_watching(self) -> None:
        threading.Thread(target=self._watch, daemon=True).start()

    def extend(self, at_least: float = 0.0) -> None:
        self._due = time.monotonic() + max(self._timeout, at_least)

    def shorten(self, seconds: float, explanation: str) -> None:
        """Be overdue after that long, and then give the explanation in place of a stack."""
        self._explanation = explanation
        self._due = time.monotonic() + seconds

    def clear(self) -> None:
        self._due = None
        self._explanation = ""

    def _watch(self) -> None:
        while (due := self._due) is None or time.monotonic() < due:
            time.sleep(0.5)
        stack = "".join(main_stack())
        stuck = f"got no further in {self._timeout:g} s (--dl-timeout). It is at:\n{stack}"
        text = f"\ndlbench: rank {self._rank} {self._explanation or stuck}\nNot timed.\n"
        os.write(self._stderr, text.encode())
        time.sleep(1.5)  # For the others to say where they are, before the launcher ends them.
        os._exit(1)


class LaunchedRankPlugin:
    """A pytest plugin that keeps this rank in step with the others, and silent unless it is first.

    `stop_recording` keeps this process from saving and summarising results.
    """

    def __init__(
        self, config: pytest.Config, launcher: Launcher, stop_recording: Callable[[], None]
    ) -> None:
        self._config = config
        self._launcher = launcher
        self._stop_recording = stop_recording
        self._deadline = _OwnDeadline(launcher.rank, options.rank_timeout(config))
        self._world: World | None = None

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        config = self._config
        launcher = self._launcher.name
        if options.uses_workers(config):
            raise pytest.UsageError(
                f"dlbench: a gate starts its own ranks, so run it with --dl-hosts and no "
                f"{launcher}. Or compare two runs' files with `dlbench compare`."
            )
        reason = f"{SKIP_PREFIX}it has no ranks, and every process of {launcher} would run it"
        for item in items:
            if VARIANT in item.stash and not item.stash[VARIANT].rank_layout:
                item.add_marker(pytest.mark.skip(reason=reason))
        if self._launcher.rank != 0:
            self._stop_recording()
            pytest_benchmark_internals.write_nothing(config)
            pytest_internals.discard_junit_xml(config)
            pytest_internals.silence_terminal(config)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        variant = item.stash.get(VARIANT, None)
        if variant and variant.rank_layout and variant.obstacle is None:
            if self._world is None:
                self._world = self._join()
            self._deadline.extend(at_least=SECONDS_TO_START)
            self._world.share(None, f"the start of {item.nodeid}")

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self) -> Generator[None, Any, Any]:
        """A test passes only if it does on every rank."""
        report = yield
        if self._deadline.is_set and (report.when == "call" or not report.passed):
            endings = self._share_ending(report)
            if why := _disagreement(endings, self._launcher.size):
                report.outcome = "failed"
                report.longrepr = f"Not timed: {why}"
        return report

    @pytest.hookimpl(trylast=True)
    def pytest_unconfigure(self) -> None:
        """The launcher ends every rank once one has exited with a failure, so all wait here."""
        sys.stdout.flush()
        if self._world:
            self._deadline.extend()
            with suppress(Exception):  # A rank that was interrupted has gone already.
                self._world.share(None, "leaving")
            self._deadline.clear()

    def _join(self) -> "World":
        """Meet the other ranks through the launcher, and take the first one's seed."""
        from pytest_dlbench.benchmark.ranks.world import World
        from pytest_dlbench.communication import require_collectives

        launcher = self._launcher
        self._deadline.start_watching()
        self._deadline.extend(at_least=SECONDS_TO_START)
        try:
            framework = "torch" if launcher.name == "torchrun" else "numpy"
            module = require_collectives(frameworks.distributed(framework), framework)
            channel = module.launcher_channel(launcher.rank, launcher.size)
        except DlbenchError as error:
            pytest.exit(f"dlbench: under {launcher.name}, {error}", pytest.ExitCode.USAGE_ERROR)

        def allgather(value: str) -> list[str]:
            values: list[str] = channel(value)
            self._deadline.extend()
            return values

        world = self._config.stash[WORLD] = World(launcher.rank, launcher.size, allgather)
        self._config.stash[HEARTBEAT] = lambda text: self._deadline.extend()
        self._config.option.dl_seed = world.share(options.seed(self._config), "the seed")[0]
        return world

    def _share_ending(self, report: pytest.TestReport) -> dict[int, _Ending]:
        """How the test ended on each of the ranks that have come to its end."""
        from pytest_dlbench.benchmark.ranks.world import OutOfStep

        world = self._world
        assert world is not None
        own = _Ending(report.outcome, "" if report.passed else report.longreprtext)
        if not report.passed:
            explanation = f"failed, and the others are still waiting for it.\n{own.text}"
            self._deadline.shorten(_GRACE_SECONDS, explanation)
        # A rank that was told of another's end at a meeting of its own has had this one.
        if not any(label == _END_OF_TEST for label, _ in world.last_shared):
            with suppress(OutOfStep):
                world.share(own, _END_OF_TEST)
        self._deadline.clear()
        return {
            rank: _Ending(*value)
            for rank, (label, value) in enumerate(world.last_shared)
            if label == _END_OF_TEST
        }


def _disagreement(endings: Mapping[int, _Ending], size: int) -> str | None:
    """Which rank is to blame, unless the test ended alike on them all."""
    if len(endings) == size and len({ending.outcome for ending in endings.values()}) == 1:
        return None
    for rank, ending in endings.items():
        if ending.outcome != "passed":
            return f"rank {rank} of {size} {ending.outcome}.\n{ending.text}"
    return f"rank {min(endings)} of {size} left the test early."
