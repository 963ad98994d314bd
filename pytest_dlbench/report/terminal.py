"""The summary at the end of a run."""

import io
import statistics
import textwrap
from collections import Counter
from collections.abc import Mapping, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from pytest_dlbench.compare import memory
from pytest_dlbench.report import contests, devices, distributed, training, units
from pytest_dlbench.results.records import LayerTime, Result, Timing
from pytest_dlbench.settings import PHASES

WIDTH = 100
_LAYERS_SHOWN = 8

_LABELS = ("", "", "", "")
_FIGURES = ("median", "95%", "stop", "first", "items/s", "FLOP/s", "bytes/s", "roof", "memory")
# Left out in this order if the table is too wide, so that no figure is cut short.
_SPARE = ("stop", "bytes/s", "first")
_STOPS = {"precision": "target", "time": "budget", "turns": "turns"}
_LEGEND = (
    "stop: sampling ended on the precision target, or on the time budget. "
    "first: the first call, which the median leaves out."
)
_CACHES = "is quicker on values that it has seen, so it was timed on new ones"
_ROOF = " roof: the share of the device's measured ceiling."


def summary(
    results: Sequence[tuple[str, Result]],
    failed: int,
    skipped: Mapping[str, int],
    timing_off: str | None,
    out_of_memory: Sequence[str] = (),
) -> list[str]:
    """`results` are paired with their group: the test's id without the words of the matrix."""
    timed = [(group, result, result.timing) for group, result in results if result.timing]
    unchecked = sum(result.check is None for _, result in results)
    counts = [f"{len(results) - unchecked} checked{' and timed' if timed else ''}"]
    counts += [f"{unchecked} {'' if timing_off else 'timed but '}UNCHECKED"] if unchecked else []
    counts += [f"{failed} failed, with no time kept"] if failed else []
    sentences = [_LEGEND + _ROOF * any(result.roofline for _, result, _ in timed)] if timed else []
    sentences += devices.laggards(results)
    sentences += distributed.caveats([result for _, result in results])
    sentences += [f"{count} skipped: {reason}." for reason, count in skipped.items()]
    sentences += [f"Out of memory: {name}." for name in out_of_memory]
    sentences.append(
        ", ".join(counts) + "." + (f" Nothing was timed: {timing_off}." if timing_off else "")
    )
    wrapped = [line for text in sentences for line in textwrap.wrap(text, WIDTH)]
    reported = [(group, r.reported) for group, r in results if r.reported]
    tools = [line for pair in reported for line in textwrap.wrap(training.of_tool(*pair), WIDTH)]
    return [*_table(timed), *tools, *contests.ranked([result for _, result in results]), *wrapped]


def _table(timed: Sequence[tuple[str, Result, Timing]]) -> list[str]:
    if not timed:
        return []
    groups = list(dict.fromkeys(group for group, _, _ in timed))
    places = {group: place for place, group in enumerate(groups)}
    # Within a layer and a phase, the frameworks of one precision are neighbours.
    ordered = sorted(timed, key=lambda row: (places[row[0]], *_order(row[1])))
    rows = [_cells(result, timing) for _, result, timing in ordered]
    header, *rendered = _render(rows)
    names = _shortened(groups)
    lines, previous = [f"  {header}"], None
    for (group, result, timing), line in zip(ordered, rendered, strict=True):
        if group != previous:
            lines += textwrap.wrap(names[group] + _size_of(result), WIDTH)
        lines.append(f"  {line}")
        for remark in _remarks(result, timing):
            lines += textwrap.wrap(
                remark,
                WIDTH,
                initial_indent=" " * 6,
                subsequent_indent=" " * 6,
                break_long_words=False,
                break_on_hyphens=False,
            )
        lines += _slowest_layers(result.layers or []) + distributed.matrices(result.distributed)
        previous = group
    return lines


def _size_of(result: Result) -> str:
    is_model = result.parameters and result.identity.model and result.identity.mode
    return f", {result.parameters:,} parameters" if is_model else ""


def _slowest_layers(layers: Sequence[LayerTime]) -> list[str]:
    total = sum(layer.seconds for layer in layers)
    slowest = sorted(layers, key=lambda layer: -layer.seconds)[:_LAYERS_SHOWN]
    return [
        f"{part.seconds / total:10.0%} {units.seconds(part.seconds):>7}  {part.name} ({part.kind})"
        for part in slowest
    ]


def _order(result: Result) -> tuple[int, str, bool, str]:
    identity = result.identity
    return (
        PHASES.index(identity.phase),
        identity.device,
        identity.precision[2:] != "32",
        identity.precision,
    )


def _shortened(groups: Sequence[str]) -> dict[str, str]:
    """Without the file's name, unless that is what tells two tests apart."""
    short = [group.partition("::")[2] for group in groups]
    counts = Counter(short)
    return {
        group: name if counts[name] == 1 else group
        for group, name in zip(groups, short, strict=True)
    }


def _cells(result: Result, timing: Timing) -> list[str]:
    identity, median = result.identity, timing.median
    rates = (timing.items_per_second, timing.flops_per_second, timing.bytes_per_second)
    return [
        identity.phase,
        identity.device,
        identity.precision,
        " ".join(filter(None, (identity.framework, identity.mode))),
        units.seconds(median.value, units.digits(median.value, median.margin)),
        units.margin(median),
        _STOPS[timing.measurements[-1].stopped_by],
        units.seconds(timing.first_call),
        *(
            units.rate(rate, min(units.digits(rate, median.margin), 3)) if rate else ""
            for rate in rates
        ),
        f"{result.roofline.share:.0%}" if result.roofline else "",
        units.size(timing.peak_memory) if timing.peak_memory else "",
    ]


def _render(rows: Sequence[Sequence[str]]) -> list[str]:
    headings = (*_LABELS, *_FIGURES)
    used = [column for column in range(len(headings)) if any(row[column] for row in rows)]
    widths = [1 + max(map(len, column)) for column in zip(headings, *rows, strict=True)]
    for spare in map(headings.index, _SPARE):
        if sum(widths[column] for column in used) > WIDTH - 2 and spare in used:
            used.remove(spare)
    table = Table(box=None, padding=(0, 1, 0, 0), pad_edge=False)
    for column in used:
        table.add_column(
            headings[column], justify="right" if headings[column] else "left", no_wrap=True
        )
    for row in rows:
        table.add_row(*(Text(row[column]) for column in used))
    text = io.StringIO()
    Console(file=text, width=WIDTH - 2, color_system=None, force_jupyter=False).print(table)
    return [line.rstrip() for line in text.getvalue().splitlines()]


def _remarks(result: Result, timing: Timing) -> list[str]:
    remarks = ["UNCHECKED"] if result.check is None else []
    dtype = result.identity.precision.replace("tf32", "fp32").replace("autocast", "bf16")
    returned = {output.partition("[")[0] for output in result.identity.outputs.values()}
    if (floats := {name for name in returned if name[:2] in ("fp", "bf")}) and dtype not in floats:
        remarks.append(f"returns {', '.join(sorted(floats))}")
    if any(measurement.disturbed for measurement in timing.measurements):
        remarks.append("other processes held up nearly every sample, so this time is too long")
    if not all(measurement.steady for measurement in timing.measurements):
        remarks.append("the time was still drifting")
    remarks += _on_repetition(timing)
    if (mean := statistics.fmean(timing.samples)) > 1.5 * timing.median.value:
        remarks.append(
            f"some calls are far slower than the median: the mean is {units.seconds(mean)}"
        )
    if timing.percentiles:
        tail = (f"{name} {units.seconds(value, 3)}" for name, value in timing.percentiles.items())
        remarks.append(f"latency: {', '.join(tail)}")
    remarks += devices.remarks(result, timing)
    if result.training:
        remarks += training.sentences(result.training)
    if result.distributed:
        remarks += distributed.sentences(result.distributed)
    if result.trace:
        remarks.append(f"trace: {result.trace}")
    if rival := timing.rival:
        theirs = units.seconds(
            rival.median.value, units.digits(rival.median.value, rival.median.margin)
        )
        remarks.append(
            f"speed-up {units.ratio(rival.speedup)} over {rival.name}, which takes {theirs}"
        )
        if rival.caches_values:
            remarks.append(f"{rival.name} {_CACHES}")
    return remarks


def _on_repetition(timing: Timing) -> list[str]:
    """What shows only in many calls: a cache, a stall or a leak."""
    remarks = [f"it {_CACHES}"] if timing.caches_values else []
    for measurement in timing.measurements:
        if stall := measurement.stall:
            about = "" if stall.regular else "about "
            included = "includes" if measurement.calls_per_sample >= stall.every else "leaves out"
            remarks.append(
                f"one call in {about}{stall.every} stalls for {units.seconds(stall.seconds)}, "
                f"which adds {stall.share:.0%} to the mean; the median {included} that"
            )
            break
    retained = {"": timing.retained_memory, " on the device": timing.retained_device_memory}
    for where, size in retained.items():
        if size and size > memory.LEAK_SLACK:
            remarks.append(f"each call keeps {units.size(size)}{where} for good")
    return remarks
