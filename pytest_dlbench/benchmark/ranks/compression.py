"""What a compressor saves and costs, beside its uncompressed twin."""

import statistics
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

from pytest_dlbench.checks import ReplicatedModel
from pytest_dlbench.communication import CompressedReplicas, ExchangeReading
from pytest_dlbench.results.records import Compression, Distributed, Training

_STEPS = 25
# A step counts as compressed if its payload is at most this share of the twin's.
_COMPRESSED = 0.95


def typical_steps(
    model: ReplicatedModel, every: Sequence[CompressedReplicas]
) -> list[ExchangeReading]:
    """One reading for each of the replicas, from steps that were taken in alternation."""
    batches = model.batches(every[0].numbers, 0)
    with ExitStack() as meters:
        readings = [meters.enter_context(replicas.metered(timed=True)) for replicas in every]
        for _ in range(_STEPS):
            for replicas in every:
                replicas.step(batches)
    return [_typical(model, steps) for steps in readings]


def _typical(model: ReplicatedModel, steps: Sequence[ExchangeReading]) -> ExchangeReading:
    # Some compressors send only now and then, so counts are averaged. Times have outliers.
    own = {
        "payload": statistics.fmean(step.payload for step in steps),
        "sent": statistics.fmean(step.sent for step in steps),
        "collectives": statistics.fmean(step.collectives for step in steps),
        "encode": statistics.median(step.encode for step in steps),
        "exchange": statistics.median(step.exchange for step in steps),
        "decode": statistics.median(step.decode for step in steps),
    }
    ranks = [ExchangeReading(**fields) for fields in model.ranks.share(own, "the meters")]
    return ExchangeReading(
        payload=statistics.fmean(rank.payload for rank in ranks),
        sent=statistics.fmean(rank.sent for rank in ranks),
        collectives=statistics.fmean(rank.collectives for rank in ranks),
        encode=max(rank.encode for rank in ranks),
        # A rank that waits longer in a collective is waiting for another's encoding.
        exchange=min(rank.exchange for rank in ranks),
        decode=max(rank.decode for rank in ranks),
    )


def added_to(
    record: Distributed,
    ours: ExchangeReading,
    twin: ExchangeReading,
    twin_sent: float | None,
    training_steps: Sequence[ExchangeReading],
    twin_training: Training | None,
) -> Distributed:
    """`twin_sent` is the twin's `bytes_sent`. If the system counts none, the meters' serve."""
    missing = dict(record.missing)
    sent = record.bytes_sent
    if sent is None or twin_sent is None:
        sent = ours.sent
        twin_sent = twin.sent
        missing.pop("bytes_sent", None)
    compression = Compression(
        payload=None,
        counted=None,
        twin_payload=twin.payload,
        twin_bytes_sent=twin_sent,
        compressed=0.0,
        encode=None,
        exchange=None,
        decode=None,
        twin_exchange=twin.exchange,
        break_even=None,
        twin=twin_training,
    )
    if not ours.collectives:
        why = "the hook's collectives do not go through torch.distributed's Python functions"
        missing |= dict.fromkeys(("compression.payload", "compression.break_even"), why)
        compression = replace(compression, compressed=float(sent / twin_sent <= _COMPRESSED))
        return replace(record, bytes_sent=sent, compression=compression, missing=missing)
    shares = [step.payload / twin.payload for step in training_steps or [ours]]
    compression = replace(
        compression,
        payload=ours.payload,
        counted=ours.sent,
        compressed=statistics.fmean(share <= _COMPRESSED for share in shares),
        encode=ours.encode,
        exchange=ours.exchange,
        decode=ours.decode,
    )
    bytes_saved = twin_sent - sent
    seconds_spent = ours.encode + ours.decode - twin.encode - twin.decode
    if bytes_saved <= (1 - _COMPRESSED) * twin_sent:
        missing["compression.break_even"] = "it sends no less, so it pays at no speed"
    elif seconds_spent <= 0:
        missing["compression.break_even"] = "it costs no time, so it pays at any speed"
    else:
        compression = replace(compression, break_even=bytes_saved / seconds_spent)
    return replace(record, bytes_sent=sent, compression=compression, missing=missing)
