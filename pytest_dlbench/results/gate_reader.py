"""Reads the verdicts in a run file."""

import json

from pytest_dlbench.results.outline import NULL, FileOutline
from pytest_dlbench.results.records import Verdict, from_json
from pytest_dlbench.results.series import GateRun, RunInfo


def read(file: FileOutline, run: RunInfo, hardware: str) -> GateRun | None:
    """None if the run was no gate. A test that has no result has its verdict in a list apart."""
    untimed = file.dlbench.verdicts if file.dlbench else []
    saved = {str(entry["fullname"]): entry["verdict"] for entry in untimed}
    seconds = {}
    for entry in file.benchmarks:
        seconds[entry.fullname] = entry.median_and_bounds[0]
        if entry.result and entry.result.verdict != NULL:
            saved[entry.fullname] = json.loads(bytes(entry.result.verdict))
    if not saved:
        return None
    verdicts = {name: from_json(Verdict, verdict) for name, verdict in saved.items()}
    for name, verdict in verdicts.items():
        ratio = verdict.ratio
        if ratio and not (ratio.value > 0 and 0 <= ratio.low <= ratio.high):
            raise ValueError(f"{name} has no possible ratio")
    finished = file.dlbench is None or file.dlbench.finished
    return GateRun(run, hardware, verdicts, seconds, finished)
