"""Every figure of each result, in a row of its own. The summary shows these with `-v`."""

import io
from collections.abc import Iterator, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from pytest_dlbench.report import distributed, labels, remarks, units
from pytest_dlbench.report.tables.pivots import TimedTest
from pytest_dlbench.report.wrapping import WIDTH, remark_lines, wrapped
from pytest_dlbench.results.records import LayerTime, Result, StopReason

_ROW_INDENT = " " * 2
_LAYERS_SHOWN = 8

# The phase, device, precision and framework need no heading.
_HEADINGS = (
    *("", "", "", ""),
    *("median", "95%", "stop", "first", "items/s", "FLOP/s", "bytes/s", "roof", "memory"),
)
# Left out in this order if the table is too wide, so that no number is cut short.
_OPTIONAL_HEADINGS = ("stop", "bytes/s", "first")
_STOPS: dict[StopReason, str] = {"precision": "target", "time": "budget", "turns": "turns"}


def legend(rows: Sequence[TimedTest]) -> list[str]:
    if not rows:
        return []
    text = (
        "stop: sampling ended on the precision target, or on the time budget. "
        "first: the first call, which the median leaves out."
    )
    if any(row.result.roofline for row in rows):
        text += " roof: the share of the device's measured ceiling."
    return [text]


def lines(rows: Sequence[TimedTest]) -> list[str]:
    if not rows:
        return []
    groups = list(dict.fromkeys(row.group for row in rows))
    positions = {group: index for index, group in enumerate(groups)}

    def order(row: TimedTest) -> tuple[int, int, str, tuple[bool, str]]:
        """Within a group and a phase, the frameworks of one precision are neighbours."""
        identity = row.result.identity
        phase, precision = labels.phase_order(identity), labels.precision_order(identity)
        return positions[row.group], phase, identity.device, precision

    ordered = sorted(rows, key=order)
    header, *rendered = _render([_cells(row) for row in ordered])
    titles = labels.shortened(groups)
    found = [_ROW_INDENT + header]
    previous_group = None
    for row, line in zip(ordered, rendered, strict=True):
        if row.group != previous_group:
            found += wrapped([titles[row.group] + _model_size(row.result)])
        found += [_ROW_INDENT + line, *_details(row)]
        previous_group = row.group
    return found


def _model_size(result: Result) -> str:
    return f", {result.parameters:,} parameters" if labels.is_model(result) else ""


def _details(row: TimedTest) -> Iterator[str]:
    """The lines under a row."""
    for remark in remarks.about(row.result, row.timing):
        yield from remark_lines(remark)
    if row.result.layers:
        yield from _slowest_layers(row.result.layers)
    if row.result.distributed:
        yield from distributed.matrices(row.result.distributed)


def _slowest_layers(layers: Sequence[LayerTime]) -> Iterator[str]:
    total = sum(layer.seconds for layer in layers)
    for layer in sorted(layers, key=lambda layer: -layer.seconds)[:_LAYERS_SHOWN]:
        share, seconds = layer.seconds / total, units.seconds(layer.seconds)
        yield f"{share:10.0%} {seconds:>7}  {layer.name or 'the model itself'} ({layer.kind})"


def _cells(row: TimedTest) -> list[str]:
    """One for each of `_HEADINGS`."""
    identity, roofline, timing = row.result.identity, row.result.roofline, row.timing
    stopped_by = timing.measurements[-1].stopped_by

    def rate(value: float | None) -> str:
        return units.rate(value, min(units.digits(value, timing.median.margin), 3)) if value else ""

    return [
        identity.phase,
        identity.device,
        identity.precision,
        labels.framework_and_mode(identity),
        units.estimated_seconds(timing.median),
        units.margin(timing.median),
        _STOPS.get(stopped_by, stopped_by),
        units.seconds(timing.first_call),
        rate(timing.items_per_second),
        rate(timing.flops_per_second),
        rate(timing.bytes_per_second),
        f"{roofline.share:.0%}" if roofline else "",
        units.size(timing.peak_memory) if timing.peak_memory else "",
    ]


def _render(rows: Sequence[Sequence[str]]) -> list[str]:
    """The headings and then each row, in aligned columns."""
    width = WIDTH - len(_ROW_INDENT)
    columns = _columns_that_fit(rows, width)
    table = Table(box=None, padding=(0, 1, 0, 0), pad_edge=False)
    for column in columns:
        heading = _HEADINGS[column]
        table.add_column(heading, justify="right" if heading else "left", no_wrap=True)
    for row in rows:
        table.add_row(*(Text(row[column]) for column in columns))
    text = io.StringIO()
    Console(file=text, width=width, color_system=None, force_jupyter=False).print(table)
    return [line.rstrip() for line in text.getvalue().splitlines()]


def _columns_that_fit(rows: Sequence[Sequence[str]], width: int) -> list[int]:
    columns = [column for column in range(len(_HEADINGS)) if any(row[column] for row in rows)]
    widths = [1 + max(map(len, cells)) for cells in zip(_HEADINGS, *rows, strict=True)]
    for optional in map(_HEADINGS.index, _OPTIONAL_HEADINGS):
        if sum(widths[column] for column in columns) > width and optional in columns:
            columns.remove(optional)
    return columns
