"""What a compressor saves and costs, beside its uncompressed twin."""

import statistics
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from pytest_dlbench.benchmark.ranks.team import Team
from pytest_dlbench.communication import CompressedReplicas, ExchangeReading
from pytest_dlbench.results.records import Compression, Training

_STEPS = 25
# A step counts as compressed if its payload is at most this share of the twin's.
_COMPRESSED = 0.95


def readings(team: Team, sides: Sequence[CompressedReplicas]) -> list[ExchangeReading]:
    """A typical step of each, taken in alternation."""
    batches = team.batches(sides[0].numbers, 0)
    with ExitStack() as meters:
        taken = [meters.enter_context(side.metered(timed=True)) for side in sides]
        for side in [*sides] * _STEPS:
            side.step(batches)
    return [_typical(team, steps) for steps in taken]


def _typical(team: Team, readings: Sequence[ExchangeReading]) -> ExchangeReading:
    """A rank that waits in a collective is waiting for another's encoding."""
    own = {key: statistics.median(vars(r)[key] for r in readings) for key in vars(readings[0])}
    for key in ("payload", "sent", "collectives"):  # Some compressors send only now and then.
        own[key] = statistics.fmean(vars(r)[key] for r in readings)
    every = team.ranks.share(own, "the meters")
    how: dict[str, Any] = {"encode": max, "decode": max, "exchange": min}
    return ExchangeReading(
        **{key: how.get(key, statistics.fmean)([r[key] for r in every]) for key in own}
    )


def record(
    ours: ExchangeReading,
    twin: ExchangeReading,
    sent: Sequence[float],
    trained: Sequence[ExchangeReading],
    twin_training: Training | None,
) -> tuple[Compression, dict[str, str]]:
    """`sent` has the compressor's bytes and the twin's, and `trained` each step of its training."""
    missing, break_even, seen = {}, None, ours.collectives > 0
    saved, spent = sent[1] - sent[0], ours.encode + ours.decode - twin.encode - twin.decode
    if not seen:
        why = "the hook's collectives do not go through torch.distributed's Python functions"
        missing = dict.fromkeys(("compression.payload", "compression.break_even"), why)
    elif saved <= (1 - _COMPRESSED) * sent[1]:
        missing["compression.break_even"] = "it sends no less, so it pays at no speed"
    elif spent <= 0:
        missing["compression.break_even"] = "it costs no time, so it pays at any speed"
    else:
        break_even = saved / spent
    shares = (
        [step.payload / twin.payload for step in trained or [ours]] if seen else [sent[0] / sent[1]]
    )
    return Compression(
        payload=ours.payload if seen else None,
        counted=ours.sent if seen else None,
        twin_payload=twin.payload,
        twin_bytes_sent=sent[1],
        compressed=statistics.fmean(share <= _COMPRESSED for share in shares),
        encode=ours.encode if seen else None,
        exchange=ours.exchange if seen else None,
        decode=ours.decode if seen else None,
        twin_exchange=twin.exchange,
        break_even=break_even,
        twin=twin_training,
    ), missing
