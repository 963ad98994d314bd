"""Training runs in words."""

from dataclasses import astuple

from pytest_dlbench.report import units
from pytest_dlbench.results.records import Reported, Training

# A sampler is remarked on once its batches are this much more skewed than chance makes them.
_SKEWED = 1.25


def sentences(training: Training) -> list[str]:
    curves, last = training.curves, training.curves[0].epochs[-1]
    counts = sorted(len(curve.epochs) for curve in curves)
    epochs = f"{counts[0]} to {counts[-1]}" if counts[0] < counts[-1] else str(counts[0])
    ending = [f"{training.data}: {epochs} epoch{'s' * (counts[-1] > 1)}"]
    ending[0] += f" on each of {len(curves)} seeds" if curves[1:] else ""
    ending[0] += f" in {units.seconds(training.seconds)}"
    ending += [] if curves[1:] else [f"loss {last.loss:.3g}"]
    ending += [] if training.accuracy is None else [f"test accuracy {training.accuracy:.1%}"]
    ending += [] if training.perplexity is None else [f"perplexity {training.perplexity:.4g}"]
    found = [", ".join(ending)]
    if training.target and training.seconds_to_target:
        fastest, *_, slowest = sorted(curve.seconds for curve in curves * 2)
        spread = f" ({units.seconds(fastest)} to {units.seconds(slowest)})" if curves[1:] else ""
        found.append(
            f"time to {100 * training.target:g}%: "
            f"{units.seconds(training.seconds_to_target)}{spread}"
        )
    pace = (
        f"{units.seconds(training.seconds_per_batch)} a batch, of which "
        f"{units.seconds(training.waiting_per_batch)} waiting for data"
    )
    if bias := training.label_bias:
        skewed = bias.batch > _SKEWED * bias.shuffled_batch + 0.01
        pace += f"; label bias {bias.epoch:.1%}"
        pace += f", and {bias.batch:.0%} a batch ({bias.shuffled_batch:.0%} shuffled)" * skewed
    return [*found, pace]


def of_tool(test: str, reported: Reported) -> str:
    total = f", {units.seconds(reported.seconds, 3)} in all" if reported.seconds else ""
    each = units.seconds(reported.seconds_per_batch, 3)
    return f"{test.rpartition('::')[2]}: UNCHECKED. The tool reports {each} a batch{total}."


def table(training: Training) -> list[str]:
    """Every epoch, for a log."""
    lines = ["seed epoch    seconds    waiting       loss  test loss   accuracy"]
    for curve in training.curves:
        for number, epoch in enumerate(curve.epochs):
            figures = ("-" if value is None else f"{value:.5g}" for value in astuple(epoch))
            lines.append(f"{curve.seed:4} {number:5}" + "".join(f"{f:>11}" for f in figures))
    return [*lines, *sentences(training)]
