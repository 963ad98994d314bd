"""A new machine against a trusted one. Other hardware is the point here, and no obstacle."""

import math
import re
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from pytest_dlbench.compare import stored
from pytest_dlbench.results.records import BenchmarkTime, Run, Verdict, VerdictOutcome
from pytest_dlbench.settings import Limits

# For a device's benchmarks taken together, which is far steadier than any one of them.
LIMIT = 0.15
# The outcomes of which even one keeps a machine from qualifying, and how an objection words them.
DISQUALIFYING: dict[VerdictOutcome, str] = {
    "slower": "far slower",
    "missing": "failed or missing",
    "not comparable": "not measured in the same way",
}
# Up to this share of disturbed results hardly moves a device's overall ratio.
_TOLERATED_DISTURBED = 0.1
_GPU_IN_ID = re.compile(r"(?<=-)cuda\d+(?=-)")


@dataclass(frozen=True)
class Qualification:
    """How a new machine stands against a trusted one.

    Attributes:
        objections: Why it is not qualified.
        doubts: What would be objections, had other processes not been running.
        verdicts: Each benchmark's, by its id.
        overall: By device, the geometric mean of its times over the trusted ones.
        differences: What differs between the set-ups, with the trusted value first.
    """

    objections: list[str]
    doubts: list[str]
    verdicts: dict[str, Verdict]
    overall: dict[str, float]
    differences: dict[str, tuple[str, str]]

    @property
    def qualified(self) -> bool:
        return not (self.objections or self.doubts)


@dataclass(frozen=True)
class _Pair:
    """A benchmark that both machines timed, and how the two times compare."""

    name: str
    trusted: BenchmarkTime
    new: BenchmarkTime
    verdict: Verdict
    blames_disturbance: bool


def qualify(trusted: Run, new: Run, limit: float = LIMIT) -> Qualification:
    pairs = _pairs(trusted, new, limit)
    verdicts = _verdicts(trusted, new, pairs)
    overall = _overall(pairs)
    objections, doubts = _of_single_benchmarks(pairs, limit)

    disturbed = {
        "trusted": sum(_is_disturbed(pair.trusted) for pair in pairs),
        "new": sum(_is_disturbed(pair.new) for pair in pairs),
    }
    tolerated = _TOLERATED_DISTURBED * len(new.benchmarks)
    for machine, count in disturbed.items():
        if count > tolerated:
            doubts.append(f"{count} of the {machine} machine's results may be too long")
    if disturbed["new"] > tolerated:
        doubts += _slow_devices(overall, limit)
    else:
        objections += _slow_devices(overall, limit)

    objections += _disqualifying_outcomes(verdicts)
    if not overall:
        objections.append("the two runs have no benchmark in common")
    objections += _faults_without_a_verdict(trusted, new, verdicts)
    return Qualification(objections, doubts, verdicts, overall, _setup_differences(trusted, new))


def _pairs(trusted: Run, new: Run, limit: float) -> list[_Pair]:
    # One benchmark alone is noisy, so it has to be far out.
    limits = Limits(max(limit, math.expm1(3 * stored.UNKNOWN_DRIFT)))
    pairs = []
    for name, time in new.benchmarks.items():
        old = _counterpart(name, trusted)
        if old is None:
            continue
        verdict, blames_disturbance = stored.judge(
            old, [_on_hardware_of(old, time)], stored.UNKNOWN_DRIFT, limits, len(new.benchmarks)
        )
        if verdict.outcome == "new":
            # Both ran one suite, so they were given other sizes or modes.
            verdict = replace(verdict, outcome="not comparable")
        pairs.append(_Pair(name, old, time, verdict, blames_disturbance))
    return pairs


def _counterpart(name: str, trusted: Run) -> BenchmarkTime | None:
    """A card that the trusted machine lacks is held against its first."""
    return trusted.benchmarks.get(name) or trusted.benchmarks.get(_GPU_IN_ID.sub("cuda0", name))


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


def _verdicts(trusted: Run, new: Run, pairs: Sequence[_Pair]) -> dict[str, Verdict]:
    absent = Verdict("missing", reason="the trusted machine has it, and this one gave no time")
    verdicts = {name: absent for name in trusted.benchmarks if name not in new.benchmarks}
    verdicts |= dict.fromkeys(new.failed_checks, stored.FAILED_CHECK)
    verdicts |= dict.fromkeys(new.benchmarks, Verdict("new"))
    verdicts |= {pair.name: pair.verdict for pair in pairs}
    return verdicts


def _overall(pairs: Sequence[_Pair]) -> dict[str, float]:
    logs = defaultdict(list)
    for pair in pairs:
        if ratio := pair.verdict.ratio:
            device = pair.new.result.identity.device if pair.new.result else "cpu"
            logs[device].append(math.log(ratio.value))
    return {device: math.exp(statistics.fmean(own)) for device, own in sorted(logs.items())}


def _of_single_benchmarks(pairs: Sequence[_Pair], limit: float) -> tuple[list[str], list[str]]:
    """The objections and the doubts that one benchmark is enough for, beside its verdict."""
    objections: list[str] = []
    doubts: list[str] = []
    for pair in pairs:
        name = pair.name.partition("::")[2]
        slowdown = _sustained_slowdown(pair.new)
        if slowdown > max(_sustained_slowdown(pair.trusted), 0.0) + limit:
            remarks = doubts if _is_disturbed(pair.new) else objections
            remarks.append(f"{name} slows by {slowdown:.0%} under sustained load")
        if pair.blames_disturbance:
            doubts.append(f"{name} is far slower")
    return objections, doubts


def _sustained_slowdown(time: BenchmarkTime) -> float:
    return time.timing.sustained.slowdown if time.timing and time.timing.sustained else 0.0


def _is_disturbed(time: BenchmarkTime) -> bool:
    return time.timing is not None and time.timing.disturbed


def _slow_devices(overall: Mapping[str, float], limit: float) -> list[str]:
    return [
        f"{device} takes {ratio - 1:.0%} longer overall, and the limit is {limit:.0%}"
        for device, ratio in overall.items()
        if ratio > 1 + limit
    ]


def _disqualifying_outcomes(verdicts: Mapping[str, Verdict]) -> list[str]:
    objections = []
    for outcome, words in DISQUALIFYING.items():
        if count := sum(verdict.outcome == outcome for verdict in verdicts.values()):
            objections.append(f"benchmarks that are {words}: {count}")
    return objections


def _faults_without_a_verdict(trusted: Run, new: Run, verdicts: Mapping[str, Verdict]) -> list[str]:
    """Verdicts start from the trusted machine's times, and these are faults where it has none."""
    objections = [
        f"{name}: {reason.rstrip('.')}"
        for name, reason in new.failure_reasons.items()
        if name not in verdicts
    ]
    if not trusted.finished:
        objections.append("the trusted machine's run stopped before its last test. Run it again")
    return objections


def _setup_differences(trusted: Run, new: Run) -> dict[str, tuple[str, str]]:
    before, after = _setup(trusted), _setup(new)
    return {
        label: (before.get(label, "none"), after.get(label, "none"))
        for label in before | after
        if before.get(label) != after.get(label)
    }


def _setup(run: Run) -> dict[str, str]:
    """The machine, its libraries and its devices, as text by label."""
    setup = dict(run.machine)
    for result in (time.result for time in run.benchmarks.values() if time.result):
        setup |= result.versions
        if (timing := result.timing) and not result.distributed:
            device = result.identity.device
            setup[device] = timing.conditions.device_name
            if device == "cpu":
                setup.setdefault("threads", str(timing.conditions.threads))
            if (card := timing.telemetry) and card.power_limit:
                setup[f"{device} power limit"] = f"{card.power_limit:g} W"
    return setup
