"""What ranks add to a result, in words."""

from collections.abc import Callable, Sequence

from pytest_dlbench.report import units
from pytest_dlbench.results.records import Compression, Distributed, Result, Scaling


def _rate(value: float) -> str:
    return f"{units.size(value)}/s"


def sentences(ranks: Distributed) -> list[str]:
    facts = [f"{ranks.engine}" + f" on {ranks.hosts} hosts" * (ranks.hosts > 1)]
    if ranks.algorithm_bandwidth and ranks.bus_bandwidth:
        facts.append(
            f"algorithm {_rate(ranks.algorithm_bandwidth)}, bus {_rate(ranks.bus_bandwidth)}"
        )
    if ranks.bytes_sent is not None and not ranks.compression:
        facts.append(f"a rank sends {units.size(ranks.bytes_sent)}")
    found = ["; ".join(facts + ([_scaling(ranks.scaling)] if ranks.scaling else []))]
    return found + (_compression(ranks, ranks.compression) if ranks.compression else [])


def _scaling(scaling: Scaling) -> str:
    text = f"scaling {scaling.weak.value:.0%} weak"
    text += f", {scaling.strong.value:.0%} strong" if scaling.strong else ""
    # Noise can put the share of a free exchange a little below nothing.
    share = None if scaling.communicating is None else max(scaling.communicating, 0)
    return text + ("" if share is None else f"; {share:.0%} communicating")


def _compression(ranks: Distributed, found: Compression) -> list[str]:
    lines = []
    if not found.compressed:
        lines.append("NEVER COMPRESSED: every step sent as much as the uncompressed twin's")
    elif found.compressed < 0.9:
        lines.append(f"only {found.compressed:.0%} of its steps were compressed")
    sizes = (units.size(value or 0) for value in (ranks.bytes_sent, found.twin_bytes_sent))
    lines.append("a rank sends {} a step, and uncompressed {}".format(*sizes))
    if found.encode is not None and found.exchange is not None and found.decode is not None:
        times = map(
            units.seconds, (found.encode, found.exchange, found.decode, found.twin_exchange)
        )
        lines.append(
            "in turn: encode {}, exchange {}, decode {}; the twin's exchange {}".format(*times)
        )
    if found.break_even:
        lines.append(
            f"estimate, latency aside: it pays below {units.rate(8 * found.break_even, 2)}bit/s"
        )
    else:
        lines.append(ranks.missing["compression.break_even"])
    if found.twin and found.twin.accuracy is not None:
        lines.append(f"uncompressed, on the same seeds: test accuracy {found.twin.accuracy:.1%}")
    return lines


def matrices(ranks: Distributed | None) -> list[str]:
    def table(
        title: str, rows: Sequence[Sequence[float | None]], show: Callable[[float], str]
    ) -> list[str]:
        lines = [f"{title:>15}" + "".join(f"{f'to {rank}':>10}" for rank in range(len(rows)))]
        for rank, row in enumerate(rows):
            lines.append(
                f"{f'from {rank}':>15}" + "".join(f"{show(v) if v else '-':>10}" for v in row)
            )
        return lines

    if not (ranks and ranks.latency_matrix and ranks.bandwidth_matrix) or ranks.ranks > 8:
        return []
    latency = table("latency", ranks.latency_matrix, units.seconds)
    return latency + table("bandwidth", ranks.bandwidth_matrix, _rate)


def caveats(results: Sequence[Result]) -> list[str]:
    every = [result.distributed for result in results if result.distributed]
    kinds = {
        "talk over loopback, which is no network": sum(r.loopback and r.ranks > 1 for r in every),
        "share cores with one another and their engine": sum(r.shared_cores for r in every),
    }
    return [f"In {n} result{'s' * (n > 1)}, the ranks {what}." for what, n in kinds.items() if n]
