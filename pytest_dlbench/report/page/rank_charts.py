"""Charts of results on several ranks: scaling, and the speed of their links."""

from collections.abc import Hashable, Iterator, Sequence

from pytest_dlbench.report import distributed, labels, units
from pytest_dlbench.report.page import vega
from pytest_dlbench.report.page.charts import Chart, LastResult, chart_of_group, on_same_hardware
from pytest_dlbench.report.page.vega import Spec, category, mark, quantity, rounded

# With more ranks than this, a matrix has no space for its numbers.
_MOST_RANKS_LABELLED = 12


def link_note(group: Sequence[LastResult]) -> str:
    """Why these results say little about a real cluster, if that is so."""
    every = [one.result.distributed for one in group if one.result.distributed]
    facts = []
    if any(ranks.loopback for ranks in every):
        facts.append("over loopback")
    if any(ranks.shared_cores for ranks in every):
        facts.append("on shared cores")
    return ", ".join(facts)


def scaling(every: Sequence[LastResult]) -> Iterator[Chart]:
    """A scheme's efficiency against the number of ranks."""

    def key(one: LastResult) -> Hashable:
        identity, ranks = one.result.identity, one.result.distributed
        if not (ranks and ranks.scaling):
            return None
        what = one.function, identity.model, identity.scheme, str(identity.inputs)
        return what, identity.device, identity.precision, ranks.hosts > 1

    for group in on_same_hardware(every, key):
        if len(group) < 2:
            continue
        rows: list[Spec] = [
            {"ranks": ranks.ranks, "efficiency": rounded(efficiency.value), "line": kind}
            for one in group
            if (ranks := one.result.distributed) and ranks.scaling
            for kind, efficiency in (("weak", ranks.scaling.weak), ("strong", ranks.scaling.strong))
            if efficiency
        ]
        x = quantity("ranks", "ranks (count)", number_format="d")
        x["axis"]["values"] = sorted({row["ranks"] for row in rows})
        y = quantity("efficiency", "scaling efficiency (%)", zero=True, number_format=".0%")
        identity = group[0].result.identity
        title = f"{identity.scheme} on {identity.model} by ranks"
        yield chart_of_group(title, group, vega.lines(rows, x, y), link_note(group))


def bandwidths(every: Sequence[LastResult]) -> Iterator[Chart]:
    """A collective's bus bandwidth against the size of its message."""

    def key(one: LastResult) -> Hashable:
        identity, ranks = one.result.identity, one.result.distributed
        if not (ranks and ranks.bus_bandwidth):
            return None
        return identity.scheme, identity.device, identity.precision

    for group in on_same_hardware(every, key):
        rows: list[Spec] = [
            {
                "size": ranks.message_bytes,
                "bandwidth": rounded(ranks.bus_bandwidth),
                "latency": units.seconds(one.timing.median.value),
                "line": distributed.on_hosts(f"{ranks.engine}, {ranks.ranks} ranks", ranks),
            }
            for one in group
            if (ranks := one.result.distributed)
        ]
        if len({row["size"] for row in rows}) < 2:
            continue
        x = quantity("size", "message size (bytes)", log=True, number_format="~s")
        y = quantity("bandwidth", "bus bandwidth (bytes/s)", log=True, number_format="~s")
        x["axis"]["values"] = y["axis"]["values"] = [10**power for power in range(13)]
        title = str(group[0].result.identity.scheme)
        yield chart_of_group(title, group, vega.lines(rows, x, y), link_note(group))


def matrices(every: Sequence[LastResult]) -> Iterator[Chart]:
    """The bandwidth and the latency from each rank to each other."""
    for one in every:
        ranks = one.result.distributed
        if ranks is None:
            continue
        for what, unit, scale, matrix in (
            ("bandwidth", "GB/s", 1e9, ranks.bandwidth_matrix),
            ("latency", "µs", 1e-6, ranks.latency_matrix),
        ):
            if matrix is not None:
                title = f"{labels.without_file(one.series.name)}: {what}"
                spec = _matrix(matrix, f"{what} ({unit})", scale)
                yield chart_of_group(title, [one], spec, link_note([one]))


def _matrix(matrix: Sequence[Sequence[float | None]], title: str, scale: float) -> Spec:
    rows: list[Spec] = [
        {"from": sender, "to": receiver, "value": float(f"{value / scale:.3g}")}
        for sender, values in enumerate(matrix)
        for receiver, value in enumerate(values)
        if value
    ]
    layers = [mark("rect", {"color": vega.heat_colours("value", title, "blues")})]
    if len(matrix) <= _MOST_RANKS_LABELLED:
        is_dark = f"datum.value > {0.55 * max(row['value'] for row in rows)}"
        ink = {"condition": {"test": is_dark, "value": "#fff"}, "value": "#111"}
        layers.append(mark("text", {"text": {"field": "value"}, "color": ink}))
    every_rank = {"domain": list(range(len(matrix)))}
    x = category("to", "to (rank)", axis={"labelAngle": 0}, scale=every_rank)
    y = category("from", "from (rank)", scale=every_rank)
    return vega.layered(rows, *layers, height=200, x=x, y=y)
