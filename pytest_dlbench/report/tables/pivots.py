"""Arranges results by their parameters: shapes down, and implementations across."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple, TypeVar

from pytest_dlbench.report import labels
from pytest_dlbench.results.records import (
    Estimate,
    Identity,
    Parametrization,
    Result,
    Timing,
    UntimedRival,
)

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)

# The words of a heading, such as ("torch", "bf16"), or a rival's name alone.
Column = tuple[str, ...]

# A test with this many sets of parameters gets a table to itself.
_ROWS_OF_A_SWEEP = 3
_NAMES_FOR_OWN_CODE = ("ours", "this code")


class TimedTest(NamedTuple):
    """A result that was timed. `group` is its test's id without the words of the matrix."""

    group: str
    result: Result
    timing: Timing

    @property
    def function(self) -> str:
        return labels.without_parameters(self.group)

    @property
    def parametrization(self) -> Parametrization:
        """A result that did not record it goes by its id."""
        in_brackets = self.group.partition("[")[2].removesuffix("]")
        by_id = Parametrization({}, {"": in_brackets} if in_brackets else {})
        return self.result.parametrization or by_id


@dataclass(frozen=True)
class PivotCell:
    """One implementation's figures on one set of parameters.

    Attributes:
        test: The one that timed it.
        speedup: For a rival, its time over the test's own in the same rounds.
    """

    test: TimedTest
    median: Estimate
    peak_memory: int | None
    error: float | None
    speedup: Estimate | None = None
    against: str | None = None

    @property
    def work(self) -> tuple[float, str] | None:
        """What one call does, with the unit of its rate. A rival does as much."""
        found = labels.main_rate(self.test.result, self.test.timing)
        return (found[0] * self.test.timing.median.value, found[1]) if found else None


@dataclass(frozen=True)
class PivotRow:
    """One set of a test function's parameters. A rival that dropped out is in `untimed`."""

    function: str
    parametrization: Parametrization
    cells: dict[Column, PivotCell] = field(default_factory=dict)
    untimed: dict[Column, UntimedRival] = field(default_factory=dict)

    def ratio(self, column: Column, first: Column) -> float | None:
        """That column's time over the first one's."""
        if column not in self.cells or first not in self.cells:
            return None
        cell = self.cells[column]
        if cell.speedup:
            return cell.speedup.value
        return cell.median.value / self.cells[first].median.value

    def fastest(self) -> list[Column]:
        """The fastest first, and then any whose interval overlaps with its own."""
        is_race = any(cell.speedup for cell in self.cells.values())
        times = {
            column: (cell.speedup or Estimate(1, 1, 1)) if is_race else cell.median
            for column, cell in self.cells.items()
        }
        ranked = sorted(times, key=lambda column: times[column].value)
        return [column for column in ranked if times[column].low <= times[ranked[0]].high]


@dataclass(frozen=True)
class PivotSection:
    """The rows that share a setting, such as a phase. `words` tell it from the other sections."""

    words: str
    rows: list[PivotRow]


@dataclass(frozen=True)
class Pivot:
    """One table's numbers.

    Attributes:
        words: The setting that all its results share, such as "torch cpu fp32".
        is_race: Whether its first column was timed in alternation with the others.
        left_out: By its id, why each other test of its functions has no time.
    """

    words: str
    columns: list[Column]
    sections: list[PivotSection]
    is_race: bool
    left_out: dict[str, str] = field(default_factory=dict)

    @property
    def rows(self) -> list[PivotRow]:
        return [row for section in self.sections for row in section.rows]

    @property
    def functions(self) -> list[str]:
        return list(dict.fromkeys(row.function for row in self.rows))

    @property
    def tests(self) -> list[TimedTest]:
        cells = (cell for row in self.rows for cell in row.cells.values())
        return [cell.test for cell in cells if cell.speedup is None]


def pivots(tests: Iterable[TimedTest], left_out: Mapping[str, str] | None = None) -> list[Pivot]:
    """A table for each race and each sweep. Other tests share one where their columns allow.

    `left_out` says, by its id, why a test failed or did not fit in memory.
    """
    tests = list(tests)
    found = []
    others = []
    for own in grouped(tests, lambda test: test.function).values():
        if any(test.timing.rivals or test.timing.untimed_rivals for test in own):
            found.append(_race(own))
        elif heading := _implementation_heading(own):
            found.append(_by_parameter(own, heading))
        elif len({str(test.parametrization.labels) for test in own}) >= _ROWS_OF_A_SWEEP:
            found.append(_by_framework_and_precision(own))
        else:
            others.append(own)
    for sharing in _with_like_columns(others):
        found.append(_by_framework_and_precision([t for t in tests if t.function in sharing]))
    functions = list(dict.fromkeys(test.function for test in tests))
    found.sort(key=lambda pivot: min(map(functions.index, pivot.functions)))
    return [replace(pivot, left_out=_of_functions(left_out or {}, pivot)) for pivot in found]


def _of_functions(by_id: Mapping[str, str], pivot: Pivot) -> dict[str, str]:
    functions = set(pivot.functions)
    return {
        test: text for test, text in by_id.items() if labels.without_parameters(test) in functions
    }


def geometric_mean(speedups: Sequence[Estimate]) -> Estimate:
    """Each comes from a race of its own, so their errors add as independent ones do."""
    mean = statistics.geometric_mean(one.value for one in speedups)
    below = math.hypot(*(math.log(one.value / one.low) for one in speedups)) / len(speedups)
    above = math.hypot(*(math.log(one.high / one.value) for one in speedups)) / len(speedups)
    return Estimate(mean, mean * math.exp(-below), mean * math.exp(above))


def grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups: dict[K, list[T]] = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def _race(tests: Sequence[TimedTest]) -> Pivot:
    # The test with the most timed rivals has them in the order in which they were given.
    fullest_first = sorted((test.timing for test in tests), key=lambda one: -len(one.rivals))
    names = [rival.name for timing in fullest_first for rival in timing.rivals]
    names += [rival.name for timing in fullest_first for rival in timing.untimed_rivals]
    own = (_own_name(tests, names),)
    arranged = _Arrangement(tests)
    for test in tests:
        row = arranged.place(test, own)
        for rival in test.timing.rivals:
            row.cells[(rival.name,)] = PivotCell(
                test, rival.median, rival.peak_memory, rival.error, rival.speedup, rival.against
            )
        row.untimed.update({(rival.name,): rival for rival in test.timing.untimed_rivals})
    return arranged.pivot([own, *((name,) for name in dict.fromkeys(names))], is_race=True)


def _own_name(tests: Sequence[TimedTest], rivals: Sequence[str]) -> str:
    """Its function's name, if it has one that is no rival's."""
    name, *others = {test.timing.name or "" for test in tests}
    if name.isidentifier() and not others and name not in rivals:
        return name
    return next((one for one in _NAMES_FOR_OWN_CODE if one not in rivals), "")


def _implementation_heading(tests: Sequence[TimedTest]) -> str | None:
    """The parameter, if any, that is no number and changes nothing but the code that is timed."""
    for heading in tests[0].parametrization.labels:
        if not all(_is_word(test, heading) for test in tests):
            continue
        rows = grouped(tests, partial(_row_key, across=heading)).values()
        if any(len(row) > 1 for row in rows) and all(map(_do_the_same_work, rows)):
            return heading
    return None


def _is_word(test: TimedTest, heading: str) -> bool:
    known = test.result.parametrization
    if known is None or heading not in known.labels:
        return False
    return isinstance(known.values.get(heading, ""), str)


def _row_key(test: TimedTest, across: str) -> Hashable:
    rest = _without(test.parametrization, across).labels
    return tuple(_setting(test.result.identity).values()), tuple(rest.items())


def _do_the_same_work(tests: Sequence[TimedTest]) -> bool:
    def work(one: Identity) -> object:
        return one.inputs, one.arguments, one.model, one.recipe, one.scheme

    return all(work(test.result.identity) == work(tests[0].result.identity) for test in tests)


def _by_parameter(tests: Sequence[TimedTest], heading: str) -> Pivot:
    arranged = _Arrangement(tests)
    columns: list[Column] = [(test.parametrization.labels[heading],) for test in tests]
    for test, column in zip(tests, columns, strict=True):
        arranged.place(test, column, _without(test.parametrization, heading))
    return arranged.pivot(list(dict.fromkeys(columns)))


def _without(given: Parametrization, heading: str) -> Parametrization:
    names = heading.split(", ")
    return Parametrization(
        {name: value for name, value in given.values.items() if name not in names},
        {other: label for other, label in given.labels.items() if other != heading},
    )


def _framework_and_precision(test: TimedTest) -> Column:
    return labels.framework_and_mode(test.result.identity), test.result.identity.precision


def _with_like_columns(functions: Sequence[Sequence[TimedTest]]) -> list[set[str]]:
    """A function joins a table that has all its columns. Those with one column share a list."""
    columns_of = {own[0].function: set(map(_framework_and_precision, own)) for own in functions}
    tables: dict[frozenset[Column], set[str]] = defaultdict(set)
    for function, columns in sorted(columns_of.items(), key=lambda item: -len(item[1])):
        if len(columns) == 1:
            key: frozenset[Column] = frozenset()
        else:
            key = next((wider for wider in tables if columns <= wider), frozenset(columns))
        tables[key].add(function)
    return list(tables.values())


def _by_framework_and_precision(tests: Sequence[TimedTest]) -> Pivot:
    by_function = grouped(tests, lambda test: test.function).values()
    if all(len(set(map(_framework_and_precision, own))) == 1 for own in by_function):
        arranged = _Arrangement(tests)
        for test in tests:
            arranged.place(test, ())
        return arranged.pivot([()])
    across = _varying(tests, ("framework", "precision"))
    arranged = _Arrangement(tests, across)

    def column_of(test: TimedTest) -> Column:
        return tuple(_setting(test.result.identity)[name] for name in across)

    for test in tests:
        arranged.place(test, column_of(test))
    return arranged.pivot(list(dict.fromkeys(map(column_of, arranged.in_order(tests)))))


def _setting(identity: Identity) -> dict[str, str]:
    return {
        "framework": labels.framework_and_mode(identity),
        "device": identity.device,
        "precision": identity.precision,
        "phase": identity.phase,
        "cache": labels.cache_state(identity) or "",
    }


def _varying(tests: Sequence[TimedTest], names: Iterable[str]) -> list[str]:
    settings = [_setting(test.result.identity) for test in tests]
    return [name for name in names if len({setting[name] for setting in settings}) > 1]


class _Arrangement:
    """Sorts tests into sections and rows. The parts of a setting in `across` make the columns."""

    def __init__(self, tests: Sequence[TimedTest], across: Sequence[str] = ()) -> None:
        setting = _setting(tests[0].result.identity)
        down = [name for name in setting if name not in across]
        self._in_sections = _varying(tests, down)
        self._shared = _words(setting, (name for name in down if name not in self._in_sections))
        self._frameworks = list(dict.fromkeys(_framework_and_precision(t)[0] for t in tests))
        self._sections: dict[str, dict[Hashable, list[PivotRow]]] = {
            self._section_of(test): {} for test in self.in_order(tests)
        }

    def in_order(self, tests: Iterable[TimedTest]) -> list[TimedTest]:
        def order(test: TimedTest) -> tuple[int, str, tuple[bool, str], int]:
            identity = test.result.identity
            framework = self._frameworks.index(labels.framework_and_mode(identity))
            precision, phase = labels.precision_order(identity), labels.phase_order(identity)
            return framework, identity.device, precision, phase

        return sorted(tests, key=order)

    def place(
        self, test: TimedTest, column: Column, parametrization: Parametrization | None = None
    ) -> PivotRow:
        """Two tests that would share a cell, as twice the same parameters do, get a row each."""
        parametrization = parametrization or test.parametrization
        key = test.function, tuple(parametrization.labels.items())
        rows = self._sections[self._section_of(test)].setdefault(key, [])
        row = next((one for one in rows if column not in one.cells), None)
        if row is None:
            row = PivotRow(test.function, parametrization)
            rows.append(row)
        timing = test.timing
        row.cells[column] = PivotCell(test, timing.median, timing.peak_memory, timing.error)
        return row

    def pivot(self, columns: list[Column], is_race: bool = False) -> Pivot:
        sections = [
            PivotSection(words, [row for alike in rows.values() for row in alike])
            for words, rows in self._sections.items()
        ]
        return Pivot(self._shared, columns, sections, is_race)

    def _section_of(self, test: TimedTest) -> str:
        return _words(_setting(test.result.identity), self._in_sections)


def _words(setting: Mapping[str, str], names: Iterable[str]) -> str:
    return labels.joined(" ", *(setting[name] for name in names))
