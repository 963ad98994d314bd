"""What a scheme's step costs beside the same step with no exchange."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np

from pytest_dlbench.adapter import is_out_of_memory
from pytest_dlbench.benchmark import batches
from pytest_dlbench.benchmark.ranks.timer import RankTimer
from pytest_dlbench.checks import ReplicatedModel
from pytest_dlbench.results import estimates
from pytest_dlbench.results.records import Estimate, Scaling
from pytest_dlbench.schemes import Scheme
from pytest_dlbench.timing import Workload

_BUDGET_SHARE = 0.4

# What a rank does for one step of a baseline. None is to stay idle.
Step = Callable[[], object] | None


def measure_scaling(
    model: ReplicatedModel, scheme: Scheme, timer: RankTimer, own: Workload
) -> tuple[Scaling, dict[str, str]]:
    """Returns the reasons for its nulls too. A lone rank keeps its number of threads."""
    baselines, missing = _baselines(model, scheme)

    @contextmanager
    def steps(step: Step, calls: int) -> Iterator[Callable[[], object]]:
        model.step.rewind()
        yield batches.repeated(step, calls * scheme.steps_in_a_round) if step else lambda: None

    workloads = [Workload(partial(steps, step)) for step in baselines.values()]
    ours, *others = timer.measure([own, *workloads], _BUDGET_SHARE)
    samples = {name: np.array(one.samples) for name, one in zip(baselines, others, strict=True)}

    def seconds(name: str) -> float | None:
        return float(np.median(samples[name])) if name in samples else None

    def over_ours(name: str, divisor: int = 1) -> Estimate:
        return estimates.median((samples[name] / ours.samples / divisor).tolist())

    workers = scheme.workers(model.ranks.size)
    scaling = Scaling(
        alone=float(np.median(samples["alone"])),
        alone_combined=seconds("combined"),
        independent=seconds("independent"),
        weak=over_ours("alone"),
        strong=over_ours("combined", workers) if "combined" in samples else None,
        communicating=1 - over_ours("independent").value if "independent" in samples else None,
    )
    return scaling, missing


def _baselines(model: ReplicatedModel, scheme: Scheme) -> tuple[dict[str, Step], dict[str, str]]:
    """This rank's step in each baseline that can be run, and why the others cannot."""
    ranks = model.ranks
    workers = scheme.workers(ranks.size)
    baselines: dict[str, Step] = {"alone": model.step.run if ranks.rank == 0 else None}
    missing = {}
    combined = _step_on_every_batch(model, workers) if ranks.rank == 0 else None
    if ranks.share(combined is not None, "the combined batch")[0]:
        baselines["combined"] = combined
    else:
        missing["scaling.strong"] = "the combined batch does not fit in one rank's memory"
    if workers <= ranks.size:
        baselines["independent"] = model.step.run if ranks.rank >= scheme.servers else None
    else:
        missing["scaling.communicating"] = "its replicas share a process, and cannot run apart"
    return baselines, missing


def _step_on_every_batch(model: ReplicatedModel, workers: int) -> Step:
    """The plain step on all the workers' batches at once, if that fits."""
    samples, labels = zip(*(model.drawn_batch(worker, 0) for worker in range(workers)), strict=True)
    logits, _ = model.step.logits
    try:
        all_samples, all_labels = model.stage(np.concatenate(samples), np.concatenate(labels))
        step = partial(model.step.trainer.step, {logits: all_labels}, all_samples)
        step()
    except Exception as error:
        if not is_out_of_memory(model.step.case.adapter, error):
            raise
        return None
    return step
