"""A finding as one sentence: what differs, in which layers, and at which line."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

from pytest_dlbench.compare.causes.findings import Finding, dearest, usual
from pytest_dlbench.compare.causes.matching import Portion, runs_by_name
from pytest_dlbench.compare.causes.profiles import CodePlace, LineTime, OperatorUse, SideProfile
from pytest_dlbench.profiling import Operand
from pytest_dlbench.results.records import Cause

_MOST_NAMED = 3
_LONGEST_LINE = 70
# A layer is named if it has this share of what the worst layer adds.
_LEAST_OF_WORST_LAYER = 0.3

Key = TypeVar("Key", bound=Hashable)


class Wording:
    """Words the causes that were found between two profiles."""

    def __init__(self, old: SideProfile, new: SideProfile) -> None:
        self._old = old
        self._new = new

    def cause(self, finding: Finding, seconds: float) -> Cause:
        text = self._what(finding)
        if finding.kind in ("graph break", "recompilation", "threads"):
            return Cause(finding.kind, f"{text}.", seconds)
        by_layer = _growth_by(finding, lambda use: use.layer)
        worst = max(by_layer.values(), default=0.0)
        layers = [name for name, more in by_layer.items() if more >= _LEAST_OF_WORST_LAYER * worst]
        places = _growth_by(Finding(finding.kind, new=finding.new), lambda use: use.place)
        place = next(iter(places), None)
        text = f"{text}{_where(layers, place)}."
        return Cause(finding.kind, text, seconds, layers[:_MOST_NAMED], _source(place))

    def python(self, seconds: float, same_operators: bool) -> Cause:
        text = "More time goes to Python"
        if same_operators:
            text = "The operators are the same, and the time goes to Python"
        line = _line_that_grew(self._old.lines, self._new.lines)
        if line is None:
            return Cause("python", f"{text}, outside your code.", seconds)
        layers = [line.layer] if line.layer else []
        text += _where(layers, line.place)
        if line.place.in_loop:
            text += f", which runs {line.hits:,} times"
        return Cause("python", f"{text}.", seconds, layers, _source(line.place))

    def _what(self, finding: Finding) -> str:
        sentences: dict[str, Callable[[Finding], str]] = {
            "added": lambda found: f"Adds {_counted(found.new)}",
            "replaced": _replaced,
            "lost fusion": lambda found: f"Lost a fusion. {_replaced(found)}",
            "more calls": self._more_calls,
            "slower": _slower,
            "dtype": _dtype,
            "strides": _strides,
            "shapes": _shapes,
            "other kernel": _other_kernel,
            "copy": _copy,
            "wait": lambda found: f"Waits for the device in {_counted(found.new)}",
            "graph break": self._graph_break,
            "recompilation": self._recompilation,
            "threads": self._threads,
        }
        return sentences[finding.kind](finding)

    def _more_calls(self, finding: Finding) -> str:
        before, now = (
            runs_by_name(Portion(use, use.runs) for use in side.operators or ())
            for side in (self._old, self._new)
        )
        names = _names(finding.new)
        name = next((name for name in names if 0 < before[name] < now[name]), names[0])
        text = f"Calls {name} more often, {now[name]:g} times in place of {before[name]:g}"
        if others := [other for other in names if other != name]:
            text += f", along with {_listed(others)}"
        return text

    def _graph_break(self, finding: Finding) -> str:
        text = "Has a new graph break"
        if self._new.graphs != self._old.graphs:
            text += (
                f", so {self._new.graphs:g} compiled graphs run in place of {self._old.graphs:g}"
            )
        return text + _new_reason(self._old.graph_breaks, self._new.graph_breaks)

    def _recompilation(self, finding: Finding) -> str:
        before, now = self._old.recompilations or [], self._new.recompilations or []
        text = f"Has more recompilations, {len(now)} in place of {len(before)}"
        if self._new.compilations:
            text = "A recompilation happens in every call"
        elif self._old.graphs and not self._new.graphs:
            text += ", and now runs uncompiled"
        return text + _new_reason(before, now)

    def _threads(self, finding: Finding) -> str:
        counts = f"from {self._old.threads} to {self._new.threads}"
        return f"The threads went {counts}, which slows {_listed(_names(finding.new))}"


def _replaced(finding: Finding) -> str:
    return f"Runs {_counted(finding.new)} in place of {_counted(finding.old)}"


def _slower(finding: Finding) -> str:
    ratio = usual(finding.new) / max(usual(finding.old), 1e-12)
    return f"{finding.new[0].use.name} is slower, at {ratio:.2f}× the time on like tensors"


def _dtype(finding: Finding) -> str:
    given, conversions = finding.new[: len(finding.old)], finding.new[len(finding.old) :]
    for old, new in _operand_pairs(finding.old, given):
        if old.dtype != new.dtype:
            text = f"Gives {_listed(_names(given))} another dtype, {new.dtype} for {old.dtype}"
            return f"{text}, with copies that convert" if conversions else text
    copy = dearest(finding.new).use
    source, target = copy.operands[0], copy.operands[-1]
    return (
        f"Copies {_tensor(source)} to another dtype, {target.dtype}, with {_counted(finding.new)}"
    )


def _strides(finding: Finding) -> str:
    pairs = _operand_pairs(finding.old, finding.new)
    old, new = next(pair for pair in pairs if pair[0].strides != pair[1].strides)
    before, now = (list(one.strides) if one.strides else "contiguous" for one in (old, new))
    names = _listed(_names(finding.new))
    return f"Gives {names} other strides: {_tensor(new)} was {before} and is now {now}"


def _shapes(finding: Finding) -> str:
    old, new = _worst_pair(finding)
    before, now = (", ".join(map(_tensor, use.operands[:_MOST_NAMED])) for use in (old, new))
    return f"Gives {new.name} other shapes, {now} in place of {before}"


def _other_kernel(finding: Finding) -> str:
    old, new = _worst_pair(finding)
    text = f"{new.name} works in another way"
    if added := [name for name in new.inner if name not in old.inner]:
        text += f", with {_listed(added)}"
    if removed := [name for name in old.inner if name not in new.inner]:
        text += f", without {_listed(removed)}"
    return text


def _copy(finding: Finding) -> str:
    operands = dearest(finding.new).use.operands
    what = f" of {_tensor(operands[0])}" if operands else ""
    return f"Makes an extra copy{what} with {_counted(finding.new)}"


def _worst_first(old: Sequence[Portion], new: Sequence[Portion]) -> list[tuple[Portion, Portion]]:
    pairs = zip(old, new, strict=False)
    return sorted(pairs, key=lambda pair: usual([pair[0]]) - usual([pair[1]]))


def _worst_pair(finding: Finding) -> tuple[OperatorUse, OperatorUse]:
    old, new = _worst_first(finding.old, finding.new)[0]
    return old.use, new.use


def _operand_pairs(old: Sequence[Portion], new: Sequence[Portion]) -> list[tuple[Operand, Operand]]:
    return [
        pair
        for before, now in _worst_first(old, new)
        for pair in zip(before.use.operands, now.use.operands, strict=False)
    ]


def _growth_by(finding: Finding, key: Callable[[OperatorUse], Key | None]) -> dict[Key, float]:
    """The seconds that it adds under each key, from the most down to the least."""
    growth: dict[Key, float] = defaultdict(float)
    for sign, portions in ((1, finding.new), (-1, finding.old)):
        for portion in portions:
            if (name := key(portion.use)) is not None:
                growth[name] += sign * usual([portion])
    ranked = sorted(growth.items(), key=lambda item: -item[1])
    return {name: seconds for name, seconds in ranked if seconds >= 0}


def _line_that_grew(old: Sequence[LineTime], new: Sequence[LineTime]) -> LineTime | None:
    before: dict[Hashable, float] = defaultdict(float)
    now: dict[Hashable, list[LineTime]] = defaultdict(list)
    for line in old:
        before[line.place.key] += line.seconds
    for line in new:
        now[line.place.key].append(line)
    growth = {key: sum(one.seconds for one in lines) - before[key] for key, lines in now.items()}
    if not growth or max(growth.values()) <= 0:
        return None
    return max(now[max(growth, key=growth.__getitem__)], key=lambda line: line.seconds)


def _new_reason(before: Sequence[str] | None, now: Sequence[str] | None) -> str:
    reasons = [reason for reason in now or () if reason not in (before or ())]
    return f": {reasons[0]}" if reasons else ""


def _names(portions: Sequence[Portion]) -> list[str]:
    """The dearest first."""
    return list(_growth_by(Finding("added", new=list(portions)), lambda use: use.name))


def _counted(portions: Sequence[Portion]) -> str:
    runs = runs_by_name(portions)
    return _listed([n if runs[n] == 1 else f"{n} ×{runs[n]:g}" for n in _names(portions)])


def _listed(names: Sequence[str]) -> str:
    shown = list(names[:_MOST_NAMED])
    if len(names) > _MOST_NAMED:
        shown.append(f"{len(names) - _MOST_NAMED} more")
    return " and ".join(filter(None, (", ".join(shown[:-1]), *shown[-1:])))


def _tensor(operand: Operand) -> str:
    return f"{operand.dtype}{list(operand.shape)}"


def _source(place: CodePlace | None) -> str | None:
    return f"{place.file}:{place.line}" if place else None


def _where(layers: Sequence[str], place: CodePlace | None) -> str:
    text = ""
    if layers:
        text += f", in {'layer' if len(layers) == 1 else 'layers'} {_listed(layers)}"
    if place is None:
        return text
    text += ", in a Python loop" if place.in_loop else ","
    text += f" at {_source(place)}"
    if place.function:
        text += f" in {place.function}"
    if place.text and len(place.text) <= _LONGEST_LINE:
        text += f", `{place.text}`"
    return text
