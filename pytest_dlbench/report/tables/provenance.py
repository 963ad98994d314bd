"""Where a table's numbers come from: the hardware, the versions, and how each was checked."""

from collections.abc import Iterator, Sequence

from pytest_dlbench.report import labels, units
from pytest_dlbench.report.tables.pivots import Pivot, PivotCell, TimedTest, grouped
from pytest_dlbench.report.tables.text import column_name
from pytest_dlbench.results.records import Check


def hardware(tests: Sequence[TimedTest]) -> str:
    """As in "AMD EPYC, 2 threads"."""
    devices = grouped(tests, lambda test: test.timing.conditions.device_name)
    return "; ".join(_device(name, own) for name, own in devices.items())


def _device(name: str, tests: Sequence[TimedTest]) -> str:
    if tests[0].result.identity.device != "cpu":
        return name
    counts = [test.timing.conditions.threads for test in tests]
    return f"{name}, {_range(counts, 'thread')}"


def versions(tests: Sequence[TimedTest]) -> str:
    pairs = (pair for test in tests for pair in test.result.versions.items())
    return ", ".join(f"{name} {version}" for name, version in dict.fromkeys(pairs))


def checks(pivot: Pivot) -> Iterator[str]:
    """A sentence for each way in which some columns were checked."""
    ways = {}
    for column in pivot.columns:
        if cells := [row.cells[column] for row in pivot.rows if column in row.cells]:
            ways[column_name(column)] = _as_a_rival(cells) if cells[0].speedup else _as_own(cells)
    for way, names in grouped(ways, ways.__getitem__).items():
        yield labels.joined(": ", ", ".join(names), f"{way}.")


def _as_a_rival(cells: Sequence[PivotCell]) -> str:
    if not all(cell.test.result.check for cell in cells):
        return "UNCHECKED"
    against = _either([cell.against for cell in cells if cell.against])
    if not against:
        return "this result does not say how it was checked"
    return f"checked at the timed shape, before and after timing, against {against}"


def _as_own(cells: Sequence[PivotCell]) -> str:
    records: list[Check] = [check for cell in cells if (check := cell.test.result.check)]
    if not records:
        return "UNCHECKED"
    what = "outputs"
    if all(check.gradients for check in records):
        what = "outputs and gradients"
    elif any(check.gradients for check in records):
        what = "outputs, and gradients in some tests,"
    examples = _range([check.examples for check in records], "example")
    against = _either([check.against for check in records])
    text = f"{what} checked on {examples} and again after timing, against {against}"
    raised = (note for check in records for note in check.notes if note.startswith("tolerance"))
    text = ", with the ".join([text, *dict.fromkeys(raised)])
    if unchecked := len(cells) - len(records):
        text += f". {unchecked} UNCHECKED"
    return text


def _either(oracles: Sequence[str]) -> str:
    """A backward pass may add finite differences to what its forward pass was compared with."""
    distinct = list(dict.fromkeys(oracles))
    fullest = [one for one in distinct if not any(o.startswith(f"{one}, ") for o in distinct)]
    return "; or ".join(fullest)


def _range(counts: Sequence[int], noun: str) -> str:
    most = units.counted(max(counts), noun)
    return most if min(counts) == max(counts) else f"{min(counts)} to {most}"
