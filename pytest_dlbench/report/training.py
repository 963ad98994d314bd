"""Training in words."""

from pytest_dlbench.report import units
from pytest_dlbench.results.records import Reported, Training

# A sampler is remarked on once its batches are this much more skewed than chance makes them.
_SKEWED = 1.25


def sentences(training: Training) -> list[str]:
    found = [_outcome(training)]
    if training.target and training.seconds_to_target:
        found.append(_time_to_target(training, training.target, training.seconds_to_target))
    return [*found, _pace(training)]


def _outcome(training: Training) -> str:
    seeds = len(training.curves)
    counts = [len(curve.epochs) for curve in training.curves]
    epochs = f"{max(counts)} epochs" if max(counts) > 1 else f"{max(counts)} epoch"
    if min(counts) < max(counts):
        epochs = f"{min(counts)} to {epochs}"
    if seeds > 1:
        epochs += f" on each of {seeds} seeds"
    facts = [f"{training.data}: {epochs} in {units.seconds(training.seconds)}"]
    if seeds == 1:
        facts.append(f"loss {training.curves[0].epochs[-1].loss:.3g}")
    if training.accuracy is not None:
        facts.append(accuracy(training))
    if training.perplexity is not None:
        facts.append(f"perplexity {training.perplexity:.4g}")
    return ", ".join(facts)


def accuracy(training: Training) -> str:
    """With its range over the seeds, without which a small difference looks like a real one."""
    text = f"test accuracy {training.accuracy:.1%}"
    every = [last for curve in training.curves if (last := curve.epochs[-1].accuracy) is not None]
    return f"{text} ({min(every):.1%} to {max(every):.1%})" if len(every) > 1 else text


def _time_to_target(training: Training, target: float, seconds: float) -> str:
    text = f"time to {100 * target:g}%: {units.seconds(seconds)}"
    if len(training.curves) > 1:
        times = [curve.seconds for curve in training.curves]
        text += f" ({units.seconds(min(times))} to {units.seconds(max(times))})"
    return text


def _pace(training: Training) -> str:
    text = (
        f"{units.seconds(training.seconds_per_batch)} a batch, of which "
        f"{units.seconds(training.waiting_per_batch)} waiting for data"
    )
    if bias := training.label_bias:
        text += f"; label bias {bias.epoch:.1%}"
        if bias.batch > _SKEWED * bias.shuffled_batch + 0.01:
            text += f", and {bias.batch:.0%} a batch ({bias.shuffled_batch:.0%} shuffled)"
    return text


def of_tool(test_id: str, reported: Reported) -> str:
    """What an external tool says of its run."""
    times = f"{units.seconds(reported.seconds_per_batch, 3)} a batch"
    if reported.seconds:
        times += f", {units.seconds(reported.seconds, 3)} in all"
    return f"{test_id.rpartition('::')[2]}: UNCHECKED. The tool reports {times}."


def table(training: Training) -> list[str]:
    """Every epoch, for a log."""
    lines = ["seed epoch    seconds    waiting       loss  test loss   accuracy"]
    for curve in training.curves:
        for number, epoch in enumerate(curve.epochs):
            values = epoch.seconds, epoch.waiting, epoch.loss, epoch.test_loss, epoch.accuracy
            cells = ("-" if value is None else f"{value:.5g}" for value in values)
            lines.append(f"{curve.seed:4} {number:5}" + "".join(f"{cell:>11}" for cell in cells))
    return [*lines, *sentences(training)]
