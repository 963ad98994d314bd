"""Charts of the training loss, against the time and against the bytes that were sent."""

from collections.abc import Hashable, Iterator, Sequence
from itertools import accumulate

from pytest_dlbench.report import labels
from pytest_dlbench.report.page import vega
from pytest_dlbench.report.page.charts import Chart, LastResult, chart_of_group, on_same_hardware
from pytest_dlbench.report.page.rank_charts import link_note
from pytest_dlbench.report.page.vega import Spec, quantity, rounded
from pytest_dlbench.results.records import Training

_TWIN = "uncompressed"


def losses(every: Sequence[LastResult]) -> Iterator[Chart]:
    def key(one: LastResult) -> Hashable:
        result, identity = one.result, one.result.identity
        if result.training is None:
            return None
        what = one.function, result.training.data, result.parameters
        return what, identity.device, identity.ranks

    for group in on_same_hardware(every, key):
        first = group[0]
        assert first.result.training is not None
        title = f"{labels.without_file(first.function)} on {first.result.training.data}"
        note = link_note(group)
        rows = _rows(group)
        y = quantity("loss", "training loss (nats)", log=all(row["loss"] for row in rows))
        x = quantity("seconds", "training time (s)", zero=True)
        yield chart_of_group(f"{title}: by time", group, vega.lines(rows, x, y), note)
        if sent := [row for row in rows if row["bytes"]]:
            x = quantity("bytes", "sent by a rank (bytes)", log=True, number_format="~s")
            yield chart_of_group(f"{title}: by bytes", group, vega.lines(sent, x, y), note)


def _rows(group: Sequence[LastResult]) -> list[Spec]:
    """A line for each result, and one for the first uncompressed twin among them."""
    lines: dict[str, list[Spec]] = {}
    for series, result, _ in group:
        assert result.training is not None
        identity, ranks = result.identity, result.distributed
        name = identity.scheme or f"{labels.framework_and_mode(identity)} {identity.precision}"
        if name in lines:
            name = labels.without_file(series.name)
        lines[name] = _line(name, result.training, ranks.bytes_sent if ranks else None)
        compression = ranks.compression if ranks else None
        if compression and compression.twin and _TWIN not in lines:
            lines[_TWIN] = _line(_TWIN, compression.twin, compression.twin_bytes_sent)
    return [row for line in lines.values() for row in line]


def _line(name: str, training: Training, bytes_per_step: float | None) -> list[Spec]:
    """The first seed's curve, which starts from the loss of its first batch."""
    curve = training.curves[0]
    times = accumulate((epoch.seconds for epoch in curve.epochs), initial=0.0)
    values = (*curve.first_losses[:1], *(epoch.loss for epoch in curve.epochs))
    rows = []
    for epoch, (seconds, loss) in enumerate(zip(times, values, strict=False)):
        steps = epoch * training.batches_per_epoch
        sent = None if bytes_per_step is None else steps * bytes_per_step
        rows.append(
            {
                "epoch": epoch,
                "seconds": rounded(seconds),
                "bytes": sent,
                "loss": rounded(loss),
                "line": name,
            }
        )
    return rows
