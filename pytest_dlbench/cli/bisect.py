"""Finds the commit that slowed a benchmark, by running commits side by side.

Other arguments go to pytest, as -k does. Your working tree is not touched. It exits with 0 if it
found the commit, and with 1 if not.
"""

import argparse
import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from pytest_dlbench.compare import bisection, trends
from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.report.verdicts import percent_change, word
from pytest_dlbench.results import git, reader
from pytest_dlbench.results.records import Verdict


def describe(parser: argparse.ArgumentParser) -> None:
    parser.usage = "dlbench bisect GOOD BAD [pytest arguments]"
    parser.add_argument("good", metavar="GOOD", help="a revision at which it is fast")
    parser.add_argument("bad", metavar="BAD", help="a later one at which it is slow")


def _verdicts(old: str, new: str, arguments: Sequence[str]) -> tuple[dict[str, Verdict], str]:
    """Of each benchmark that both timed, and why any other has none."""
    with tempfile.TemporaryDirectory(prefix="dlbench-") as folder:
        own = [f"--dl-against={old}", f"--dl-at={new}", f"--dl-storage={folder}", "-q", "--tb=line"]
        command = [sys.executable, "-m", "pytest", *arguments, *own]
        wide = os.environ | {"COLUMNS": "400"}  # Or pytest cuts its reasons short.
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", env=wide)
        every = {
            name: figure.result.verdict
            for file in Path(folder).glob("*.json")
            for name, figure in reader.read(file).benchmarks.items()
            if figure.result and figure.result.verdict
        }
    return {name: v for name, v in every.items() if v.ratio}, _why(every, done)


def _why(verdicts: dict[str, Verdict], done: subprocess.CompletedProcess[str]) -> str:
    lines = f"{done.stdout}\n{done.stderr}".strip().splitlines()
    absent = "the older commit has no such test. If it was renamed, bisect on each side of that"
    reasons = [f"{name}: {v.reason or absent}" for name, v in verdicts.items() if not v.ratio]
    nothing = "no test matches these arguments, or all that do are skipped"
    failed = (line for line in lines if line.startswith(("FAILED", "ERROR")))
    reasons += [nothing if line.startswith("FAILED dlbench::gate") else line for line in failed]
    return reasons[0] if reasons else "\n".join(lines[-5:])


def _ratio(verdict: Verdict) -> float:
    return verdict.ratio.value if verdict.ratio else math.nan


def _shown(verdict: Verdict) -> str:
    assert verdict.ratio is not None
    return "{} ({} to {})".format(*map(percent_change, vars(verdict.ratio).values()))


def run(options: argparse.Namespace) -> int:
    if (repository := git.root(Path.cwd())) is None:
        raise DlbenchError("This folder is not in a git repository.")
    commits = git.line(repository, options.good, options.bad)
    good, bad = commits[0], commits[-1]
    print(
        f"Commits to search: {len(commits) - 1}. Comparing {options.bad} with {options.good}.",
        flush=True,
    )
    ends, said = _verdicts(good, bad, options.rest)
    if not ends:
        raise DlbenchError(f"No benchmark could be timed at both ends: {said}")
    slower = [name for name, verdict in ends.items() if verdict.outcome == "slower"]
    name = max(slower or ends, key=lambda name: _ratio(ends[name]))
    print(f"{name}: {_shown(ends[name])}, {word(ends[name])}.", flush=True)
    if not slower:
        print("Nothing is surely slower. For a small change, lower --dl-max-slowdown.")
        return 1
    if slower[1:]:
        print(f"That is the worst of {len(slower)} that are slower. Choose another with -k.")
    whole = _ratio(ends[name])
    alone = [
        *options.rest,
        *(f"--deselect={other}" for other in ends if not name.startswith(other)),
    ]
    # The gate takes more pairs until it is sure of which side of this limit a commit is on.
    alone.append(f"--dl-max-slowdown={100 * (math.sqrt(whole) - 1):.3f}%")

    def ratio_at(commit: str) -> float | None:
        found, why = _verdicts(good, commit, alone)
        shown = _shown(verdict) if (verdict := found.get(name)) else f"no time ({why})"
        print(f"  {git.summary(repository, commit)}: {shown}", flush=True)
        return _ratio(verdict) if verdict else None

    suspects = bisection.search(commits, whole, ratio_at)
    parent = commits[commits.index(suspects[0]) - 1]
    own = _verdicts(parent, suspects[-1], alone)[0].get(name) if commits[2:] else ends[name]
    listed = "".join(f"\n  {git.summary(repository, commit)}" for commit in suspects)
    if not (own and own.ratio and own.ratio.low > 1 and _ratio(own) > whole ** (1 / 3)):
        alone_it = f"Against its parent it is {_shown(own)}" if own else "It gave no time again"
        print(
            f"No one commit explains it. Half of the slowdown is reached at:{listed}\n{alone_it}."
        )
        return 1
    partly = own.ratio.high * (1 + trends.LIMIT) < whole
    verdict = "One of several slow commits" if partly else "The first slow commit"
    verdict = "It is one of these, since some gave no time" if suspects[1:] else verdict
    print(f"{verdict}:{listed}\nAgainst the commit before: {_shown(own)}.")
    if partly:
        print(
            f"That is a part of the {whole - 1:+.0%}. For the rest, bisect before it and after it."
        )
    return int(bool(suspects[1:]))
