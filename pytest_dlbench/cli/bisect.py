"""Finds the commit that slowed a benchmark, by running commits side by side.

Other arguments go to pytest, as -k does. Your working tree is not touched. It exits with 0 if it
found the commit, and with 1 if not.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pytest_dlbench.compare import bisection
from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.report.units import percent_change
from pytest_dlbench.report.verdicts import word
from pytest_dlbench.results import git, reader
from pytest_dlbench.results.records import Estimate, Verdict

# How pytest's short summary begins the line of a test that failed, and of the gate as a whole.
_FAILURE_LINES = ("FAILED", "ERROR")
_GATE_FAILURE_LINE = "FAILED dlbench::gate"


@dataclass(frozen=True)
class _GateRun:
    """What came of running one commit against another.

    Attributes:
        verdicts: Each benchmark's, by its id.
        output: The lines that pytest printed.
    """

    verdicts: dict[str, Verdict]
    output: list[str]

    @property
    def ratios(self) -> dict[str, Estimate]:
        """Those of the benchmarks that both commits timed."""
        return {name: verdict.ratio for name, verdict in self.verdicts.items() if verdict.ratio}

    @property
    def why_untimed(self) -> str:
        """The first reason for which a benchmark has no ratio."""
        absent = "the older commit has no such test. If it was renamed, bisect on each side of that"
        for name, verdict in self.verdicts.items():
            if verdict.ratio is None:
                return f"{name}: {verdict.reason or absent}"
        for line in self.output:
            if line.startswith(_GATE_FAILURE_LINE):
                return "no test matches these arguments, or all that do are skipped"
            if line.startswith(_FAILURE_LINES):
                return line
        return "\n".join(self.output[-5:])


def describe(parser: argparse.ArgumentParser) -> None:
    parser.usage = "dlbench bisect GOOD BAD [pytest arguments]"
    parser.add_argument("good", metavar="GOOD", help="a revision at which it is fast")
    parser.add_argument("bad", metavar="BAD", help="a later one at which it is slow")


def run(options: argparse.Namespace) -> int:
    repository = git.root(Path.cwd())
    if repository is None:
        raise DlbenchError("This folder is not in a git repository.")
    commits = git.commits_between(repository, options.good, options.bad)
    _say(f"Commits to search: {len(commits) - 1}. Comparing {options.bad} with {options.good}.")
    ends = _run_gate(commits[0], commits[-1], options.rest)
    name = _choose_benchmark(ends)
    if name is None:
        return 1
    whole = ends.ratios[name].value
    arguments = [*options.rest, *_arguments_for(name, ends)]

    def ratio_at(commit: str) -> float | None:
        found = _run_gate(commits[0], commit, arguments)
        ratio = found.ratios.get(name)
        shown = _shown(ratio) if ratio else f"no time ({found.why_untimed})"
        _say(f"  {git.summary(repository, commit)}: {shown}")
        return ratio.value if ratio else None

    suspects = bisection.search(commits, whole, ratio_at)
    parent = commits[commits.index(suspects[0]) - 1]
    # With only the two ends, the suspect has been run against its parent already.
    confirmation = _run_gate(parent, suspects[-1], arguments) if len(commits) > 2 else ends
    summaries = [git.summary(repository, commit) for commit in suspects]
    return 0 if _conclude(summaries, confirmation.ratios.get(name), whole) else 1


def _run_gate(old: str, new: str, arguments: Sequence[str]) -> _GateRun:
    with tempfile.TemporaryDirectory(prefix="dlbench-") as folder:
        own = [f"--dl-against={old}", f"--dl-at={new}", f"--dl-storage={folder}", "-q", "--tb=line"]
        command = [sys.executable, "-m", "pytest", *arguments, *own]
        wide = os.environ | {"COLUMNS": "400"}  # Or pytest cuts its reasons short.
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", env=wide)
        verdicts = {
            name: time.result.verdict
            for file in Path(folder).glob("*.json")
            for name, time in reader.read(file).benchmarks.items()
            if time.result and time.result.verdict
        }
    return _GateRun(verdicts, f"{done.stdout}\n{done.stderr}".strip().splitlines())


def _choose_benchmark(ends: _GateRun) -> str | None:
    """The one that slowed most from the good commit to the bad one. None if none surely did."""
    ratios = ends.ratios
    if not ratios:
        raise DlbenchError(f"No benchmark could be timed at both ends: {ends.why_untimed}")
    slower = [name for name in ratios if ends.verdicts[name].outcome == "slower"]
    worst = max(slower or ratios, key=lambda name: ratios[name].value)
    _say(f"{worst}: {_shown(ratios[worst])}, {word(ends.verdicts[worst])}.")
    if not slower:
        _say("Nothing is surely slower. For a small change, lower --dl-max-slowdown.")
        return None
    if len(slower) > 1:
        _say(f"That is the worst of {len(slower)} that are slower. Choose another with -k.")
    return worst


def _arguments_for(name: str, ends: _GateRun) -> list[str]:
    """pytest's arguments for running that benchmark alone."""
    # --deselect takes a prefix, so an id that this one begins with has to stay.
    others = [f"--deselect={other}" for other in ends.ratios if not name.startswith(other)]
    # The gate takes more pairs until it is sure of which side of this limit a commit is on.
    limit = bisection.threshold(ends.ratios[name].value) - 1
    return [*others, f"--dl-max-slowdown={100 * limit:.3f}%"]


def _conclude(suspects: Sequence[str], against_parent: Estimate | None, whole: float) -> bool:
    """Prints what the search found. Returns whether that is one commit."""
    listed = "".join(f"\n  {suspect}" for suspect in suspects)
    if against_parent is None or not bisection.is_a_cause(against_parent, whole):
        _say(f"No one commit explains it. Half of the slowdown is reached at:{listed}")
        if against_parent:
            _say(f"Against its parent it is {_shown(against_parent)}.")
        else:
            _say("It gave no time again.")
        return False
    is_a_part = bisection.is_only_a_part(against_parent, whole)
    if len(suspects) > 1:
        _say(f"It is one of these, since some gave no time:{listed}")
    elif is_a_part:
        _say(f"One of several slow commits:{listed}")
    else:
        _say(f"The first slow commit:{listed}")
    _say(f"Against the commit before: {_shown(against_parent)}.")
    if is_a_part:
        _say(
            f"That is a part of the {whole - 1:+.0%}. For the rest, bisect before it and after it."
        )
    return len(suspects) == 1


def _shown(ratio: Estimate) -> str:
    interval = f"{percent_change(ratio.low)} to {percent_change(ratio.high)}"
    return f"{percent_change(ratio.value)} ({interval})"


def _say(text: str) -> None:
    """A search takes minutes, so a log gets each line at once."""
    print(text, flush=True)
