"""What is said of devices: their readings, their ceilings, and a card that lags its like."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from pytest_dlbench.report import units
from pytest_dlbench.results.records import Estimate, Result, Timing

_LAGS = 1.05


def remarks(result: Result, timing: Timing) -> list[str]:
    found, card = [], timing.telemetry
    if (roof := result.roofline) and roof.impossible:
        found.append(
            f"FASTER THAN POSSIBLE: {roof.share:.2g} times the device's measured {roof.bound} "
            "ceiling. Either the work is overstated, or some of it is not being done or waited for"
        )
    if timing.host is not None:
        cache = {"graph": "graph replay", None: ""}.get(
            result.identity.cache, f"{result.identity.cache} cache"
        )
        found.append(", ".join(filter(None, (cache, f"host {units.seconds(timing.host)} a call"))))
    if any(measurement.slowed for measurement in timing.measurements):
        found.append("the card was throttled throughout, so this time is too long")
    elif dropped := sum(measurement.throttled or 0 for measurement in timing.measurements):
        found.append(f"throttled samples dropped: {dropped}")
    if card and card.other_processes:
        found.append(f"other processes on the card: {card.other_processes}")
    if timing.energy:
        found.append(f"energy {timing.energy:.3g} J a call")
    elif "energy" in timing.missing and "--dl-energy" not in timing.missing["energy"]:
        found.append(f"no energy: {timing.missing['energy']}")
    if long := timing.sustained:
        why = f" ({', '.join(card.throttle_reasons)})" if card and card.throttle_reasons else ""
        found.append(
            f"after {long.seconds:.0f} s without a pause: {long.slowdown:+.1%} in time{why}"
        )
    return found


def laggards(results: Sequence[tuple[str, Result]]) -> list[str]:
    """Each card is held against the median of the others of its model, benchmark by benchmark."""
    same: dict[tuple[Any, ...], dict[str, Estimate]] = defaultdict(dict)
    for group, result in results:
        if (timing := result.timing) and (one := result.identity).device != "cpu":
            key = (
                timing.conditions.device_name,
                group,
                one.framework,
                one.precision,
                one.phase,
                one.mode,
            )
            same[key][one.device] = timing.median
    ratios: dict[tuple[str, str], list[tuple[float, bool]]] = defaultdict(list)
    for key, cards in same.items():
        for device, own in cards.items() if len(cards) > 1 else ():
            others = [other for name, other in cards.items() if name != device]
            usual = statistics.median(other.value for other in others)
            sure = own.low > statistics.median(other.high for other in others)
            ratios[device, key[0]].append((own.value / usual, sure))
    lines = []
    for (device, model), found in sorted(ratios.items()):
        typical = statistics.median(ratio for ratio, _ in found)
        if typical > _LAGS and (slower := sum(sure for _, sure in found)) > len(found) / 2:
            lines.append(
                f"{device} takes {typical - 1:.0%} longer than its like ({model}), and is slower "
                f"in {slower} of {len(found)} benchmarks."
            )
    return lines
