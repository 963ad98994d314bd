"""What ranks add to a result, in words."""

from collections.abc import Callable, Iterator, Sequence

from pytest_dlbench.report import training, units
from pytest_dlbench.results.records import Compression, Distributed, Result, Scaling

# The matrices of more ranks than this would not fit in the terminal.
_MOST_RANKS_SHOWN = 8


def sentences(ranks: Distributed) -> list[str]:
    facts = [on_hosts(ranks.engine, ranks)]
    if ranks.algorithm_bandwidth and ranks.bus_bandwidth:
        algorithm = units.bandwidth(ranks.algorithm_bandwidth)
        facts.append(f"algorithm {algorithm}, bus {units.bandwidth(ranks.bus_bandwidth)}")
    if ranks.bytes_sent is not None and not ranks.compression:
        facts.append(f"a rank sends {units.size(ranks.bytes_sent)}")
    if ranks.scaling:
        facts.append(_scaling(ranks.scaling))
    lines = ["; ".join(facts)]
    if ranks.compression:
        lines += _compression(ranks, ranks.compression)
    return lines


def on_hosts(text: str, ranks: Distributed) -> str:
    """`text`, with the number of hosts if there are several."""
    return f"{text} on {ranks.hosts} hosts" if ranks.hosts > 1 else text


def _scaling(scaling: Scaling) -> str:
    text = f"scaling {scaling.weak.value:.0%} weak"
    if scaling.strong:
        text += f", {scaling.strong.value:.0%} strong"
    if scaling.communicating is not None:
        # Noise can put the share of a free exchange a little below zero.
        text += f"; {max(scaling.communicating, 0):.0%} communicating"
    return text


def _compression(ranks: Distributed, found: Compression) -> Iterator[str]:
    if not found.compressed:
        yield "NEVER COMPRESSED: every step sent as much as the uncompressed twin's"
    elif found.compressed < 0.9:
        yield f"only {found.compressed:.0%} of its steps were compressed"
    sent = units.size(ranks.bytes_sent or 0)
    yield f"a rank sends {sent} a step, and uncompressed {units.size(found.twin_bytes_sent)}"
    if found.encode is not None and found.exchange is not None and found.decode is not None:
        yield (
            f"in turn: encode {units.seconds(found.encode)}, "
            f"exchange {units.seconds(found.exchange)}, decode {units.seconds(found.decode)}; "
            f"the twin's exchange {units.seconds(found.twin_exchange)}"
        )
    if found.break_even:
        yield f"estimate, latency aside: it pays below {units.rate(8 * found.break_even, 2)}bit/s"
    else:
        yield ranks.missing["compression.break_even"]
    if found.twin and found.twin.accuracy is not None:
        yield f"uncompressed, on the same seeds: {training.accuracy(found.twin)}"


def matrices(ranks: Distributed) -> list[str]:
    """The latency and the bandwidth from each rank to each other, if those were measured."""
    if not (ranks.latency_matrix and ranks.bandwidth_matrix) or ranks.ranks > _MOST_RANKS_SHOWN:
        return []
    return [
        *_matrix("latency", ranks.latency_matrix, units.seconds),
        *_matrix("bandwidth", ranks.bandwidth_matrix, units.bandwidth),
    ]


def _matrix(
    title: str, rows: Sequence[Sequence[float | None]], show: Callable[[float], str]
) -> Iterator[str]:
    def line(label: str, cells: Sequence[str]) -> str:
        return f"{label:>15}" + "".join(f"{cell:>10}" for cell in cells)

    yield line(title, [f"to {rank}" for rank in range(len(rows))])
    for rank, row in enumerate(rows):
        yield line(f"from {rank}", [show(value) if value else "-" for value in row])


def caveats(results: Sequence[Result]) -> list[str]:
    """Why these results say little about a real cluster."""
    every = [result.distributed for result in results if result.distributed]
    counts = {
        "talk over loopback, which is no network": sum(r.loopback and r.ranks > 1 for r in every),
        "share cores with one another and their engine": sum(r.shared_cores for r in every),
    }
    return [
        f"In {units.counted(count, 'result')}, the ranks {what}."
        for what, count in counts.items()
        if count
    ]
