"""A run that torchrun or mpiexec started: every rank is a pytest, and the first one reports."""

import os
import sys
import threading
import time
from collections.abc import Callable, Generator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import pytest

from pytest_dlbench import frameworks
from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.plugin import options, pytest_benchmark_internals, pytest_internals
from pytest_dlbench.plugin.items import VARIANT
from pytest_dlbench.plugin.worker.task import HEARTBEAT, WORLD
from pytest_dlbench.workers.ranks.launchers import Launcher

if TYPE_CHECKING:
    from pytest_dlbench.benchmark.ranks.world import World

_END = "the end of the test"
# For a rank that has failed to hear from the others, before it ends the job.
_GRACE = 10.0
_TO_START = 300.0


class LaunchedRankPlugin:
    """No parent of ours is watching, so each rank keeps the deadline, and ends the job on it."""

    def __init__(
        self, config: pytest.Config, launcher: Launcher, stop_recording: Callable[[], None]
    ) -> None:
        self._config, self._launcher = config, launcher
        self._stop_recording = stop_recording
        self._deadline: float | None = None
        self._last_words = ""
        self._log = os.dup(2)
        self._world: World | None = None

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        config, launcher = self._config, self._launcher
        if options.uses_workers(config):
            raise pytest.UsageError(
                f"dlbench: a gate starts its own ranks, so run it with --dl-hosts and no "
                f"{launcher.name}. Or compare two runs' files with `dlbench compare`."
            )
        for item in items:
            if VARIANT in item.stash and not item.stash[VARIANT].rank_layout:
                reason = (
                    f"dlbench: it has no ranks, and every process of {launcher.name} would run it"
                )
                item.add_marker(pytest.mark.skip(reason=reason))
        if launcher.rank:
            self._stop_recording()
            pytest_benchmark_internals.write_nothing(config)
            pytest_internals.discard_junit_xml(config)
            pytest_internals.silence_terminal(config)

    def _join(self) -> "World":
        from pytest_dlbench.benchmark.ranks.world import World

        launcher = self._launcher
        threading.Thread(target=self._watch, daemon=True).start()
        from pytest_dlbench.communication import require_collectives

        self._extend(max(options.rank_timeout(self._config), _TO_START))
        try:
            framework = "torch" if launcher.name == "torchrun" else "numpy"
            module = require_collectives(frameworks.distributed(framework), framework)
            channel = module.launcher_channel(launcher.rank, launcher.size)
        except DlbenchError as error:
            pytest.exit(f"dlbench: under {launcher.name}, {error}", pytest.ExitCode.USAGE_ERROR)

        def allgather(text: str) -> list[str]:
            found: list[str] = channel(text)
            self._extend()
            return found

        world = self._config.stash[WORLD] = World(launcher.rank, launcher.size, allgather)
        self._config.stash[HEARTBEAT] = lambda text: self._extend()
        self._config.option.dl_seed = world.share(options.seed(self._config), "the seed")[0]
        return world

    def _extend(self, seconds: float | None = None) -> None:
        self._deadline = time.monotonic() + (seconds or options.rank_timeout(self._config))

    def _watch(self) -> None:
        from pytest_dlbench.workers.ranks.link import main_stack

        while self._deadline is None or time.monotonic() < self._deadline:
            time.sleep(0.5)
        limit = options.rank_timeout(self._config)
        stuck = f"got no further in {limit:g} s (--dl-timeout). It is at:\n{''.join(main_stack())}"
        text = f"\ndlbench: rank {self._launcher.rank} {self._last_words or stuck}\nNot timed.\n"
        os.write(self._log, text.encode())
        time.sleep(1.5)  # For the others to say where they are, before the launcher ends them.
        os._exit(1)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self) -> Generator[None, Any, Any]:
        report = yield
        if self._deadline is not None and (report.when == "call" or not report.passed):
            self._conclude(report)
        return report

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        variant = item.stash.get(VARIANT, None)
        if variant and variant.rank_layout and variant.obstacle is None:
            self._world = self._world or self._join()
            self._extend(max(options.rank_timeout(self._config), _TO_START))
            self._world.share(None, f"the start of {item.nodeid}")

    def _conclude(self, report: pytest.TestReport) -> None:
        """A test passes only if it does on every rank."""
        from pytest_dlbench.benchmark.ranks.world import OutOfStep

        assert self._world is not None
        own = None if report.passed else [report.outcome, report.longreprtext]
        met = self._world.last_met
        if own:
            self._last_words = f"failed, and the others are still waiting for it.\n{own[1]}"
            self._extend(_GRACE)
        try:
            # A rank that was told of another's end at a meeting of its own has had this one.
            if not (met and any(label == _END for label, _ in met)):
                self._world.share(own, _END)
        except OutOfStep:
            pass
        met, self._deadline, self._last_words = self._world.last_met, None, ""
        ends = {rank: value for rank, (label, value) in enumerate(met) if label == _END}
        if len(ends) == len(met) and len({str(end and end[0]) for end in ends.values()}) == 1:
            return
        rank = max(ends, key=lambda rank: (ends[rank] is not None, -rank))
        text = f"{ends[rank][0]}.\n{ends[rank][1]}" if ends[rank] else "left the test early."
        report.outcome, report.longrepr = "failed", f"Not timed: rank {rank} of {len(met)} {text}"

    @pytest.hookimpl(trylast=True)
    def pytest_unconfigure(self) -> None:
        """The launcher ends every rank once one has exited with a failure, so all wait here."""
        sys.stdout.flush()
        if self._world:
            self._extend()
            with suppress(Exception):  # A rank that was interrupted has gone already.
                self._world.share(None, "leaving")
            self._deadline = None
