"""Views of ranks, and of training."""

from collections.abc import Hashable, Iterator, Sequence
from itertools import accumulate

from pytest_dlbench.report import units
from pytest_dlbench.report.page import charts
from pytest_dlbench.report.page.charts import Chart, Spec, label, mark, number, rounded
from pytest_dlbench.report.page.latest import Timed, chart_of, engine, function, grouped
from pytest_dlbench.results.records import Result, Training
from pytest_dlbench.results.series import Series


def _link(group: Sequence[Timed]) -> str:
    every = [result.distributed for _, result, _ in group if result.distributed]
    facts = {
        "over loopback": any(r.loopback for r in every),
        "on shared cores": any(r.shared_cores for r in every),
    }
    return ", ".join(fact for fact, holds in facts.items() if holds)


def rank_scaling(every: Sequence[Timed]) -> Iterator[Chart]:
    def key(series: Series, result: Result) -> Hashable:
        one, ranks = result.identity, result.distributed
        same = function(series), one.model, one.scheme, one.device, one.precision, str(one.inputs)
        return (*same, ranks.hosts > 1) if ranks and ranks.scaling else None

    for group in (group for group in grouped(every, key) if group[1:]):
        rows: list[Spec] = [
            {"ranks": ranks.ranks, "efficiency": rounded(found.value), "line": kind}
            for _, result, _ in group
            if (ranks := result.distributed) and ranks.scaling
            for kind, found in (("weak", ranks.scaling.weak), ("strong", ranks.scaling.strong))
            if found
        ]
        x = number("ranks", "ranks (count)", form="d")
        x["axis"]["values"] = sorted({row["ranks"] for row in rows})
        y, one = (
            number("efficiency", "scaling efficiency (%)", zero=True, form=".0%"),
            group[0][1].identity,
        )
        yield chart_of(
            f"{one.scheme} on {one.model} by ranks", group, charts.lines(rows, x, y), _link(group)
        )


def bandwidths(every: Sequence[Timed]) -> Iterator[Chart]:
    def key(series: Series, result: Result) -> Hashable:
        one, ranks = result.identity, result.distributed
        return (one.scheme, one.device, one.precision) if ranks and ranks.bus_bandwidth else None

    for group in grouped(every, key):
        rows: list[Spec] = [
            {
                "size": ranks.message_bytes,
                "bandwidth": rounded(ranks.bus_bandwidth),
                "latency": units.seconds(timing.median.value),
                "line": f"{ranks.engine}, {ranks.ranks} ranks"
                + f" on {ranks.hosts} hosts" * (ranks.hosts > 1),
            }
            for _, result, timing in group
            if (ranks := result.distributed)
        ]
        if len({row["size"] for row in rows}) > 1:
            x = number("size", "message size (bytes)", log=True, form="~s")
            y = number("bandwidth", "bus bandwidth (bytes/s)", log=True, form="~s")
            for axis in x, y:
                axis["axis"]["values"] = [10**power for power in range(13)]
            yield chart_of(
                str(group[0][1].identity.scheme), group, charts.lines(rows, x, y), _link(group)
            )


def matrices(every: Sequence[Timed]) -> Iterator[Chart]:
    for one in every:
        ranks = one[1].distributed
        for title, grid, scale in (
            ("bandwidth (GB/s)", ranks and ranks.bandwidth_matrix, 1e9),
            ("latency (µs)", ranks and ranks.latency_matrix, 1e-6),
        ):
            if not isinstance(grid, list):
                continue
            rows: list[Spec] = [
                {"from": a, "to": b, "value": cell and float(f"{cell / scale:.3g}")}
                for a, row in enumerate(grid)
                for b, cell in enumerate(row)
                if cell
            ]
            most, every_rank = max(row["value"] for row in rows), {"domain": list(range(len(grid)))}
            colour: Spec = {"field": "value", "type": "quantitative", "title": title}
            colour |= {
                "scale": {"scheme": "blues", "domainMin": 0},
                "legend": {"orient": "right", "titleOrient": "right"},
            }
            ink = {
                "condition": {"test": f"datum.value > {0.55 * most}", "value": "#fff"},
                "value": "#111",
            }
            layers = [mark("rect", {"color": colour})]
            layers += [mark("text", {"text": {"field": "value"}, "color": ink})] * (len(grid) <= 12)
            x, y = (
                label("to", "to (rank)", axis={"labelAngle": 0}, scale=every_rank),
                label("from", "from (rank)", scale=every_rank),
            )
            name = f"{charts.short(one[0].name)}: {title.partition(' ')[0]}"
            yield chart_of(
                name, [one], charts.spec(rows, *layers, height=200, x=x, y=y), _link([one])
            )


def _curve(training: Training, line: str, sent: float | None) -> list[Spec]:
    """The first seed's, from the loss of its first batch."""
    curve = training.curves[0]
    seconds = accumulate((epoch.seconds for epoch in curve.epochs), initial=0.0)
    losses = (*curve.first_losses[:1], *(epoch.loss for epoch in curve.epochs))
    return [
        {
            "epoch": n,
            "seconds": rounded(at),
            "bytes": sent and n * training.batches_per_epoch * sent,
            "loss": rounded(loss),
            "line": line,
        }
        for n, (at, loss) in enumerate(zip(seconds, losses, strict=False))
    ]


def losses(every: Sequence[Timed]) -> Iterator[Chart]:
    def key(series: Series, result: Result) -> Hashable:
        one, found = result.identity, result.training
        return found and (function(series), found.data, result.parameters, one.device, one.ranks)

    for group in grouped(every, key):
        curves: dict[str, list[Spec]] = {}
        for series, result, _ in group:
            one, ranks = result.identity, result.distributed
            line = one.scheme or f"{engine(one)} {one.precision}"
            line = charts.short(series.name) if line in curves else line
            assert result.training is not None
            curves[line] = _curve(result.training, line, ranks.bytes_sent if ranks else None)
            if ranks and (twin := ranks.compression) and twin.twin:
                curves.setdefault(
                    "uncompressed", _curve(twin.twin, "uncompressed", twin.twin_bytes_sent)
                )
        rows = [row for curve in curves.values() for row in curve]
        y = number("loss", "training loss (nats)", log=all(row["loss"] for row in rows))
        first = group[0][1].training
        title = f"{charts.short(function(group[0][0]))} on {first.data if first else ''}"
        x = number("seconds", "training time (s)", zero=True)
        yield chart_of(f"{title}: by time", group, charts.lines(rows, x, y), _link(group))
        if sent := [row for row in rows if row["bytes"]]:
            x = number("bytes", "sent by a rank (bytes)", log=True, form="~s")
            yield chart_of(f"{title}: by bytes", group, charts.lines(sent, x, y), _link(group))
