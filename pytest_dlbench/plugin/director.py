"""Runs dlbench's tests in worker processes: for a gate, for repetition, or for isolation."""

import tempfile
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import asdict, replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import pytest

from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.plugin import bridge, comparisons, launch, options
from pytest_dlbench.plugin.comparisons import SideBySide, Stored
from pytest_dlbench.plugin.marker import Support
from pytest_dlbench.plugin.matrix import PLACE
from pytest_dlbench.plugin.progress import Progress
from pytest_dlbench.records import Figure, Result, Verdict
from pytest_dlbench.regression import suite
from pytest_dlbench.report import verdicts as text
from pytest_dlbench.settings import Limits
from pytest_dlbench.workers.arena import Arena, Seat
from pytest_dlbench.workers.campaign import Campaign, Track
from pytest_dlbench.workers.merging import merge
from pytest_dlbench.workers.ranks.start import Formation
from pytest_dlbench.workers.sides import Side

_GATE = "dlbench::gate"


class Director:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._comparison: SideBySide | Stored | None = None
        self._verdicts: dict[str, Verdict] = {}
        self._objection: str | None = None
        self._deselected: set[str] = set()
        self._old_tests: dict[str, None] = {}
        self._suite_size, self._share_a_card = 0, False
        self._ran: set[str] = set()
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
        used, self._suite_size = {i.stash[PLACE].cell.framework for i in remotes}, len(remotes)
        with tempfile.TemporaryDirectory(prefix="dlbench-", ignore_cleanup_errors=True) as folder:
            scratch = Path(folder).resolve()
            try:
                self._comparison = comparisons.choose(self._config, scratch, used)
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
        if self._comparison:
            self._close_gate(session, self._comparison)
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
        comparison = self._comparison
        new = comparison.new if comparison else Side("the working tree", scratch)
        processes = options.processes(self._config) or 1

        def is_settled(track: Track) -> bool:
            limits = self._limits(items[track.nodeid])
            decided = not comparison or comparison.is_settled(track, limits, self._suite_size)
            return decided and len(track.new) >= processes

        # In a gate, a contender is held against its own past instead.
        entrants = (
            [] if comparison else [i for i in items.values() if i.stash[PLACE].support.contest]
        )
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
            campaign = Campaign(start, new, comparison.old if comparison else None, self._progress)
            nodeids = [nodeid for nodeid, item in others.items() if _station(item) == station]
            self._follow(session, items, campaign.run(nodeids, is_settled))
            self._old_tests |= dict.fromkeys(campaign.old_tests)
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

    def _limits(self, item: pytest.Item) -> Limits:
        support = item.stash[PLACE].support if PLACE in item.stash else Support()
        option = self._config.getoption
        return Limits(
            support.max_slowdown or option("dl_max_slowdown"),
            support.max_memory_growth or option("dl_max_memory_growth"),
        )

    def _report(self, item: pytest.Item, track: Track) -> None:
        self._ran.add(track.nodeid)
        if track.failure:
            self._log(
                item.nodeid, item.location, _failed(item.nodeid, item.location, track.failure)
            )
            return
        revive = partial(self._config.hook.pytest_report_from_serializable, config=self._config)
        reports = [revive(data=data) for data in track.reports]
        for report in reports:
            if isinstance(report.longrepr, list):  # A skip's tuple, after its trip through JSON.
                report.longrepr = tuple(report.longrepr)
            report.location = item.location
        if track.new and all(report.passed for report in reports):
            result, payload = merge(track.new), reports[-1].dlbench
            if self._comparison:
                verdict = self._comparison.verdict(track, self._limits(item), self._suite_size)
                self._verdicts[track.nodeid], result = verdict, replace(result, verdict=verdict)
                if suite.fails(verdict, self._config.getoption("dl_strict")):
                    call = next(report for report in reversed(reports) if report.when == "call")
                    call.outcome, call.longrepr = (
                        "failed",
                        text.failure(verdict, self._comparison.baseline),
                    )
                    payload["regressed"] = True
            payload["result"] = asdict(result)
        elif any(report.skipped for report in reports):
            self._ran.discard(track.nodeid)
        self._log(item.nodeid, item.location, reports)

    def judge(self, item: pytest.Item, measure: Callable[[], Result]) -> tuple[Result, str | None]:
        """For a test that cannot take turns. Returns its result, and why it fails the gate."""
        self._ran.add(str(item.nodeid))
        comparison, track = self._comparison, Track(str(item.nodeid), new=[measure()])
        if comparison is None:
            return track.new[0], None
        numbers = comparison if isinstance(comparison, Stored) else comparison.stored
        verdict = Verdict("not comparable", reason="it can only be compared with a saved baseline")
        if numbers:
            limits, size = self._limits(item), len(item.session.items)
            while not numbers.is_settled(track, limits, size):
                track.new.append(measure())
            verdict = numbers.verdict(track, limits, size)
        self._verdicts[track.nodeid] = verdict
        fails = suite.fails(verdict, self._config.getoption("dl_strict"))
        result = min(track.new, key=lambda result: Figure.of(result).seconds)
        failure = text.failure(verdict, comparison.baseline) if fails else None
        return replace(result, verdict=verdict), failure

    def _log(self, nodeid: Any, location: Any, reports: Sequence[pytest.TestReport]) -> None:
        hook = self._config.hook
        hook.pytest_runtest_logstart(nodeid=nodeid, location=location)
        for report in reports:
            hook.pytest_runtest_logreport(report=report)
        hook.pytest_runtest_logfinish(nodeid=nodeid, location=location)

    def _close_gate(self, session: pytest.Session, comparison: SideBySide | Stored) -> None:
        old_tests = comparison.run.figures if isinstance(comparison, Stored) else self._old_tests
        for nodeid in old_tests:
            if nodeid not in self._ran and self._would_be_selected(nodeid, session):
                self._verdicts[nodeid] = Verdict(
                    "missing", reason="the baseline has it, and this run does not"
                )
        for item in session.items:
            plain = {"benchmark", "dlbench"} & set(getattr(item, "fixturenames", ())) == {
                "benchmark"
            }
            if plain and str(item.nodeid) not in self._ran:
                reason = "it uses the benchmark fixture, and only dlbench's tests are gated"
                self._verdicts[str(item.nodeid)] = Verdict("not comparable", reason=reason)
        missing = [
            nodeid for nodeid, verdict in self._verdicts.items() if verdict.outcome == "missing"
        ]
        self._objection = suite.objection(self._verdicts)
        if missing and self._config.getoption("dl_strict") and not self._objection:
            self._objection = f"The gate is strict, and {missing[0]} is missing."
        if self._objection:
            # As a failed test, so that JUnit XML and whatever reads it are red too.
            location = ("dlbench", None, "gate")
            session.testscollected += 1
            self._log(_GATE, location, _failed(_GATE, location, self._objection))

    def _would_be_selected(self, nodeid: str, session: pytest.Session) -> bool:
        """Whether the command line covers a test that did not run."""
        if nodeid in self._deselected:
            return False
        if isinstance(self._comparison, SideBySide):
            # The baseline was collected with the same arguments, but skips are not missing on it.
            skipped_here = any(
                str(i.nodeid) == nodeid and i.stash[PLACE].obstacle
                for i in session.items
                if PLACE in i.stash
            )
            if skipped_here:
                return False
        file, _, name = nodeid.partition("::")
        for argument in self._config.args:
            path, _, part = argument.partition("::")
            covered = (self._config.invocation_params.dir / path).resolve()
            if (self._config.rootpath / file).resolve().is_relative_to(covered) and name.startswith(
                part
            ):
                return True
        return False

    @pytest.hookimpl(trylast=True)
    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if not self._comparison or not (self._verdicts or self._objection):
            return
        heading = self._comparison.heading
        terminalreporter.section("dlbench gate")
        for line in text.terminal(self._verdicts, heading, self._objection):
            terminalreporter.write_line(line)
        if file := self._config.getoption("dl_markdown"):
            with (self._config.invocation_params.dir / file).open("a", encoding="utf-8") as out:
                out.write(text.markdown(self._verdicts, heading, self._objection))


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


def _failed(nodeid: Any, location: Any, message: str) -> list[pytest.TestReport]:
    report = partial(pytest.TestReport, nodeid, location, {})
    last = report(
        "passed",
        None,
        "teardown",
        dlbench={"result": None, "failure": None} if nodeid != _GATE else None,
    )
    return [report("passed", None, "setup"), report("failed", message, "call"), last]


def _stop_if_asked(session: pytest.Session) -> None:
    if session.shouldfail:
        raise session.Failed(session.shouldfail)
    if session.shouldstop:
        raise session.Interrupted(session.shouldstop)
