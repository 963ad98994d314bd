"""Runs dlbench's tests in worker processes: for a gate, for repetition, or for isolation."""

import tempfile
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import asdict, replace
from functools import partial
from itertools import groupby
from pathlib import Path

import pytest

from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.plugin import bridge, comparisons, launch, options, replay
from pytest_dlbench.plugin.gate import Gate
from pytest_dlbench.plugin.matrix import PLACE
from pytest_dlbench.plugin.progress import Progress
from pytest_dlbench.records import Result
from pytest_dlbench.workers.arena import Arena, Seat
from pytest_dlbench.workers.campaign import Campaign, Track
from pytest_dlbench.workers.merging import merge
from pytest_dlbench.workers.ranks.start import Formation
from pytest_dlbench.workers.sides import Side


class Director:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._deselected: set[str] = set()
        self._gate: Gate | None = None
        self._share_a_card = False
        self._progress = Progress(config, "dlbench")

    def pytest_deselected(self, items: Sequence[pytest.Item]) -> None:
        self._deselected |= {str(item.nodeid) for item in items}

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool | None:
        option = self._config.option
        if (
            not self._directs
            or option.collectonly
            or (session.testsfailed and not option.continue_on_collection_errors)
        ):
            return None
        places = (item.stash[PLACE] for item in session.items if PLACE in item.stash)
        on_gpus = {p.cell.framework for p in places if p.cell.device != "cpu" and not p.obstacle}
        # TensorFlow and JAX never hand a card's memory back, short of ending their process.
        self._share_a_card = len(on_gpus) > 1
        remotes = [item for item in session.items if self._needs_worker(item)]
        used = {item.stash[PLACE].cell.framework for item in remotes}
        with tempfile.TemporaryDirectory(prefix="dlbench-", ignore_cleanup_errors=True) as folder:
            scratch = Path(folder).resolve()
            try:
                if comparison := comparisons.choose(self._config, scratch, used):
                    self._gate = Gate(self._config, comparison, len(remotes))
                    self._config.pluginmanager.register(self._gate)
                for stretch in self._stretches(session.items):
                    local = [item for item in stretch if not self._needs_worker(item)]
                    for item, following in zip(local, [*local[1:], None], strict=False):
                        self._config.hook.pytest_runtest_protocol(item=item, nextitem=following)
                        _stop_if_asked(session)
                    remote = {str(i.nodeid): i for i in stretch if self._needs_worker(i)}
                    self._run_remote(session, remote, scratch)
            except DlbenchError as error:
                raise pytest.UsageError(f"dlbench: {error}") from None
            finally:
                self._progress.clear()
        if self._gate:
            self._gate.close(session, self._deselected)
        return True

    @property
    def _directs(self) -> bool:
        """An xdist worker is given its tests one at a time."""
        return not hasattr(self._config, "workerinput")

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> bool | None:
        if self._directs or not self._needs_worker(item):
            return None
        item.session._setupstate.teardown_exact(None)
        with tempfile.TemporaryDirectory(prefix="dlbench-", ignore_cleanup_errors=True) as folder:
            self._run_remote(item.session, {str(item.nodeid): item}, Path(folder).resolve())
        return True

    def _stretches(self, items: Sequence[pytest.Item]) -> list[list[pytest.Item]]:
        """A sweep keeps the order of its rows. Other tests are grouped so as to share workers."""
        if not self._config.getoption("dl_sweep", None):
            return [list(items)]
        runs = groupby(items, lambda item: self._needs_worker(item) and _station(item))
        return [list(run) for _, run in runs]

    def _needs_worker(self, item: pytest.Item) -> bool:
        place = item.stash.get(PLACE, None)
        if place is None or place.obstacle is not None:
            return False
        if place.formation:
            return True
        if "dlbench" not in getattr(item, "fixturenames", ()):
            return False
        if self._share_a_card and place.cell.device != "cpu":
            return True
        if bridge.timing_is_off(self._config):
            return False
        apart = place.support.contest or _threads(item) is not None
        return apart or options.uses_workers(self._config)

    def _run_remote(
        self, session: pytest.Session, items: dict[str, pytest.Item], scratch: Path
    ) -> None:
        gate = self._gate
        new, old = gate.sides if gate else (Side("the working tree", scratch), None)
        processes = options.processes(self._config) or 1

        def is_settled(track: Track) -> bool:
            decided = not gate or gate.is_settled(items[track.nodeid], track)
            return decided and len(track.new) >= processes

        # In a gate, a contender is held against its own past instead.
        entrants = [] if gate else [i for i in items.values() if i.stash[PLACE].support.contest]
        others = {nodeid: item for nodeid, item in items.items() if item not in entrants}
        for station in dict.fromkeys(map(_station, others.values())):
            threads, formation, framework = station
            given = self._config, self._progress, threads
            start = (
                partial(launch.crew, *given, formation)
                if formation
                else partial(
                    launch.worker, *given, {"dl_framework": [framework]} if framework else {}
                )
            )
            campaign = Campaign(start, new, old, self._progress)
            nodeids = [nodeid for nodeid, item in others.items() if _station(item) == station]
            self._follow(session, items, campaign.run(nodeids, is_settled))
            if gate:
                gate.old_tests |= dict.fromkeys(campaign.old_tests)
        arena = Arena(
            partial(launch.contender, self._config, self._progress, scratch), self._progress
        )
        self._follow(session, items, arena.run(self._contests(entrants), processes))

    def _follow(
        self,
        session: pytest.Session,
        items: dict[str, pytest.Item],
        tracks: Generator[Track, None, None],
    ) -> None:
        with closing(tracks):
            for track in tracks:
                self._progress.clear()
                self._report(items[track.nodeid], track)
                _stop_if_asked(session)

    def _contests(self, entrants: Sequence[pytest.Item]) -> dict[str, dict[str, Seat]]:
        """Tests compete if their ids differ in framework and mode alone."""
        contests: dict[str, dict[str, Seat]] = {}
        for item in entrants:
            place, nodeid = item.stash[PLACE], str(item.nodeid)
            cell = place.cell
            name = f"{place.group(nodeid)} {cell.device} {cell.precision} {cell.phase}"
            contests.setdefault(name, {})[nodeid] = Seat(cell.framework, cell.mode, _threads(item))
        return contests

    def _report(self, item: pytest.Item, track: Track) -> None:
        if track.failure:
            reports = replay.failed(item.nodeid, item.location, track.failure)
            reports[-1].dlbench = {"result": None, "failure": None}
        else:
            reports = replay.revived(item, track.reports)
        if self._gate and not any(report.skipped for report in reports):
            self._gate.ran.add(track.nodeid)
        if track.new and all(report.passed for report in reports):
            result, payload = merge(track.new), reports[-1].dlbench
            if self._gate:
                verdict, failure = self._gate.judge(item, track)
                result = replace(result, verdict=verdict)
                if failure:
                    call = next(report for report in reversed(reports) if report.when == "call")
                    call.outcome, call.longrepr, payload["regressed"] = "failed", failure, True
            payload["result"] = asdict(result)
        replay.log(self._config, item.nodeid, item.location, reports)

    def judge(self, item: pytest.Item, measure: Callable[[], Result]) -> tuple[Result, str | None]:
        """For a test that cannot take turns. Returns its result, and why it fails the gate."""
        return self._gate.judge_alone(item, measure) if self._gate else (measure(), None)


def _threads(item: pytest.Item) -> int | None:
    count: int | None = item.callspec.params.get("dl_threads")  # type: ignore[attr-defined]
    return count


def _station(item: pytest.Item) -> tuple[int | None, Formation | None, str | None]:
    """Tests with the same one share workers. TensorFlow fixes its thread count at first use."""
    cell = item.stash[PLACE].cell
    return (
        _threads(item),
        item.stash[PLACE].formation,
        None if cell.device == "cpu" else cell.framework,
    )


def _stop_if_asked(session: pytest.Session) -> None:
    if session.shouldfail:
        raise session.Failed(session.shouldfail)
    if session.shouldstop:
        raise session.Interrupted(session.shouldstop)
