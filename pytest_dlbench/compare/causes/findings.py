"""Groups the operators in which two sides differ, so that each group has one cause."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from pytest_dlbench.compare.causes.matching import Matching, Portion, Rounds, runs_by_name
from pytest_dlbench.compare.causes.profiles import OperatorUse
from pytest_dlbench.results.records import CauseKind

# Removed operators count as replaced if they took this share of the added ones' time.
_LEAST_REPLACED = 0.03


@dataclass
class Finding:
    """The runs that one cause has removed (`old`), and those that it has brought (`new`).

    For a change to the same operators the two lists are in step.

    Attributes:
        outside: The seconds outside operators that go with it.
    """

    kind: CauseKind
    old: list[Portion] = field(default_factory=list)
    new: list[Portion] = field(default_factory=list)
    outside: float = 0.0

    @property
    def growth(self) -> Rounds:
        """In each round, the seconds that it adds."""
        return total(self.new) - total(self.old) + self.outside

    @property
    def seconds(self) -> float:
        return float(np.median(self.growth))

    @property
    def more_runs(self) -> float:
        return sum(one.runs for one in self.new) - sum(one.runs for one in self.old)


def total(portions: Iterable[Portion]) -> Rounds:
    return sum((portion.seconds for portion in portions), np.zeros(1))


def usual(portions: Iterable[Portion]) -> float:
    return float(np.median(total(portions)))


def structural(matching: Matching, old_names: set[str]) -> list[Finding]:
    """What the sides do differently, whatever it costs."""
    changes: dict[Hashable, Finding] = {}
    for old, new in matching.changed:
        kind = _kind_of_change(old.use, new.use)
        key = kind if kind in ("dtype", "strides") else (kind, new.use.name)
        finding = changes.setdefault(key, Finding(kind))
        finding.old.append(old)
        finding.new.append(new)
    others = []
    for portion in matching.added:
        use = portion.use
        if use.converts:
            changes.setdefault("dtype", Finding("dtype")).new.append(portion)
        elif use.role == "copy" or use.role == "wait":
            changes.setdefault((use.role, _line(use)), Finding(use.role)).new.append(portion)
        else:
            others.append(portion)
    return [*changes.values(), *_replacements(matching.removed, others, old_names)]


def slower(matching: Matching) -> list[list[Finding]]:
    """For each operator that both sides run alike: all its runs, and then those of each layer."""
    by_name: dict[str, dict[str | None, Finding]] = defaultdict(dict)
    for old, new in matching.same:
        groups = by_name[new.use.name]
        for key in dict.fromkeys((None, new.use.layer)):
            finding = groups.setdefault(key, Finding("slower"))
            finding.old.append(old)
            finding.new.append(new)
    return [list(groups.values()) for groups in by_name.values()]


def _kind_of_change(old: OperatorUse, new: OperatorUse) -> CauseKind:
    pairs = list(zip(old.operands, new.operands, strict=False))
    if any(before.dtype != now.dtype for before, now in pairs):
        return "dtype"
    if [one.shape for one in old.operands] != [one.shape for one in new.operands]:
        return "shapes"
    if any(before.strides != now.strides for before, now in pairs):
        return "strides"
    return "other kernel"


def _line(use: OperatorUse) -> Hashable:
    return (use.place.file, use.place.line) if use.place else use.layer or use.name


def _scope(use: OperatorUse) -> Hashable:
    """The blocks of a model differ only in their numbers."""
    if use.layer:
        return re.sub(r"\d+| \(.*", "", use.layer)
    return (use.place.file, use.place.function) if use.place else None


def _replacements(
    removed: Sequence[Portion], added: Sequence[Portion], old_names: set[str]
) -> list[Finding]:
    """What was removed is set against what was added in its layer or function, or else the most."""
    scopes: dict[Hashable, Finding] = {}
    for portion in added:
        scopes.setdefault(_scope(portion.use), Finding("replaced")).new.append(portion)
    if not scopes:
        return []
    largest = max(scopes.values(), key=lambda finding: finding.seconds)
    for portion in removed:
        scopes.get(_scope(portion.use), largest).old.append(portion)
    found = []
    lines: dict[Hashable, Finding] = {}
    for finding in scopes.values():
        if usual(finding.old) > _LEAST_REPLACED * usual(finding.new):
            finding.kind = _kind_of_replacement(finding)
            found.append(finding)
            continue
        for portion in finding.new:
            lines.setdefault(_line(portion.use), Finding("added")).new.append(portion)
    for finding in lines.values():
        if dearest(finding.new).use.name in old_names:
            finding.kind = "more calls"
    return [*found, *lines.values()]


def _kind_of_replacement(finding: Finding) -> CauseKind:
    before, now = runs_by_name(finding.old), runs_by_name(finding.new)
    lost = dearest(finding.old).use
    if now.get(lost.name, 0) > before[lost.name] and lost.role != "compiled":
        return "more calls"
    is_split = len(now) > 1 and sum(now.values()) >= 2 * sum(before.values())
    is_uncompiled = lost.role == "compiled" and dearest(finding.new).use.role != "compiled"
    return "lost fusion" if is_split or is_uncompiled else "replaced"


def dearest(portions: Sequence[Portion]) -> Portion:
    return max(portions, key=lambda portion: usual([portion]))
