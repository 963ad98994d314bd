"""A new machine against a trusted one. Other hardware is the point here, and no obstacle."""

import math
import re
import statistics
from collections import defaultdict
from dataclasses import dataclass, replace

from pytest_dlbench.compare import stored
from pytest_dlbench.results.records import BenchmarkTime, Run, Verdict
from pytest_dlbench.settings import Limits

# For a device's benchmarks taken together, which is far steadier than any one of them.
LIMIT = 0.15
# Up to this share of disturbed results hardly moves that.
_FEW = 0.1
_GPU = re.compile(r"(?<=-)cuda\d+(?=-)")


@dataclass(frozen=True)
class Qualification:
    """Attributes:
    objections: Why it is not qualified.
    doubts: What would be objections, had other processes not been running.
    overall: By device, the geometric mean of its times over the trusted ones.
    differences: What differs between the set-ups, with the trusted value first.
    """

    objections: list[str]
    doubts: list[str]
    verdicts: dict[str, Verdict]
    overall: dict[str, float]
    differences: dict[str, tuple[str, str]]


def _counterpart(name: str, trusted: Run) -> BenchmarkTime | None:
    """A card that the trusted machine lacks is held against its first."""
    return trusted.benchmarks.get(name) or trusted.benchmarks.get(_GPU.sub("cuda0", name))


def _on_hardware_of(old: BenchmarkTime, new: BenchmarkTime) -> BenchmarkTime:
    """`new`, as if it had the machine of `old`. What is measured, and how, still has to match."""
    if not (old.result and new.result and old.timing and new.timing):
        return replace(new, hardware=old.hardware)
    theirs = old.timing.conditions
    conditions = replace(
        new.timing.conditions, device_name=theirs.device_name, threads=theirs.threads
    )
    identity = replace(new.result.identity, device=old.result.identity.device)
    timing = replace(new.timing, conditions=conditions)
    return replace(new, result=replace(new.result, identity=identity, timing=timing))


def qualify(trusted: Run, new: Run, limit: float = LIMIT) -> Qualification:
    verdicts = {
        name: Verdict("missing", reason="the trusted machine has it, and this one gave no time")
        for name in trusted.benchmarks.keys() - new.benchmarks.keys()
    }
    verdicts |= dict.fromkeys(new.failed, Verdict("missing", reason="it failed its check"))
    logs, objections, doubts = defaultdict(list), list[str](), list[str]()
    unsure = dict.fromkeys(("trusted", "new"), 0)
    # One benchmark alone is noisy, so it has to be far out.
    each = Limits(max(limit, math.expm1(3 * stored.UNKNOWN_DRIFT)))
    for name, figure in new.benchmarks.items():
        if (old := _counterpart(name, trusted)) is None:
            verdicts[name] = Verdict("new")
            continue
        moved = [_on_hardware_of(old, figure)]
        found = verdicts[name] = stored.verdict(
            old, moved, stored.UNKNOWN_DRIFT, each, len(new.benchmarks)
        )
        if found.outcome == "new":  # Both ran one suite, so they were given other sizes or modes.
            verdicts[name] = replace(found, outcome="not comparable")
        if found.ratio:
            device = figure.result.identity.device if figure.result else "cpu"
            logs[device].append(math.log(found.ratio.value))
        unsure["trusted"] += _is_disturbed(old)
        unsure["new"] += _is_disturbed(figure)
        (doubts if _is_disturbed(figure) else objections).extend(_fading(name, old, figure, limit))
        if found.reason == stored.DISTURBED:
            doubts.append(f"{name.partition('::')[2]} is far slower")
    overall = {device: math.exp(statistics.fmean(own)) for device, own in sorted(logs.items())}
    busy = [run for run, count in unsure.items() if count > _FEW * len(new.benchmarks)]
    doubts += [f"{unsure[run]} of the {run} machine's results may be too long" for run in busy]
    (doubts if "new" in busy else objections).extend(
        f"{device} takes {ratio - 1:.0%} longer overall, and the limit is {limit:.0%}"
        for device, ratio in overall.items()
        if ratio > 1 + limit
    )
    for outcome, text in {
        "slower": "far slower",
        "missing": "failed or missing",
        "not comparable": "not measured in the same way",
    }.items():
        if count := sum(verdict.outcome == outcome for verdict in verdicts.values()):
            objections.append(f"benchmarks that are {text}: {count}")
    objections += [] if overall else ["the two runs have no benchmark in common"]
    before, after = _setup(trusted), _setup(new)
    keys = (key for key in {**before, **after} if before.get(key) != after.get(key))
    differences = {key: (before.get(key, "none"), after.get(key, "none")) for key in keys}
    return Qualification(objections, doubts, verdicts, overall, differences)


def _is_disturbed(figure: BenchmarkTime) -> bool:
    return bool(figure.timing and figure.timing.disturbed)


def _fading(name: str, old: BenchmarkTime, new: BenchmarkTime, limit: float) -> list[str]:
    before, after = (side.timing.sustained if side.timing else None for side in (old, new))
    if after and after.slowdown > max(before.slowdown if before else 0.0, 0.0) + limit:
        return [f"{name.partition('::')[2]} slows by {after.slowdown:.0%} under sustained load"]
    return []


def _setup(run: Run) -> dict[str, str]:
    found = dict(run.machine)
    for result in (figure.result for figure in run.benchmarks.values() if figure.result):
        found |= result.versions
        if (timing := result.timing) and not result.distributed:
            device = result.identity.device
            found[device] = timing.conditions.device_name
            if device == "cpu":
                found.setdefault("threads", str(timing.conditions.threads))
            if (card := timing.telemetry) and card.power_limit:
                found[f"{device} power limit"] = f"{card.power_limit:g} W"
    return found
