"""What a scheme's step costs beside the same step with no exchange."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np

from pytest_dlbench.adapter import is_out_of_memory
from pytest_dlbench.benchmark.ranks.team import Team
from pytest_dlbench.benchmark.ranks.timer import Lockstep
from pytest_dlbench.results import estimates
from pytest_dlbench.results.records import Estimate, Scaling
from pytest_dlbench.schemes import Scheme
from pytest_dlbench.timing import Workload


def measure(
    team: Team, scheme: Scheme, timer: Lockstep, own: Workload
) -> tuple[Scaling, dict[str, str]]:
    """Returns the reasons for its nulls too. A lone rank keeps its number of threads."""
    step, rank, workers = team.step, team.ranks.rank, scheme.workers(team.ranks.size)

    @contextmanager
    def steps(run: Callable[[], object] | None, calls: int) -> Iterator[Callable[[], object]]:
        step.rewind()
        yield lambda: [run() for _ in range(calls * scheme.steps_in_a_round)] if run else None

    combined = _on_every_batch(team, workers) if rank == 0 else None
    baselines = {"alone": step.run if rank == 0 else None}
    missing = {}
    if team.ranks.share(combined is not None, "the combined batch")[0]:
        baselines["combined"] = combined
    else:
        missing["scaling.strong"] = "the combined batch does not fit in one rank's memory"
    if workers <= team.ranks.size:
        baselines["independent"] = step.run if rank >= scheme.servers else None
    else:
        missing["scaling.communicating"] = "its replicas share a process, and cannot run apart"
    ours, *others = timer.measure(
        [own, *(Workload(partial(steps, run)) for run in baselines.values())], share=0.4
    )
    samples = {name: np.array(m.samples) for name, m in zip(baselines, others, strict=True)}

    def seconds(name: str) -> float | None:
        return float(np.median(samples[name])) if name in samples else None

    def share(name: str, divisor: int = 1) -> Estimate:
        return estimates.median((samples[name] / ours.samples / divisor).tolist())

    return Scaling(
        alone=float(np.median(samples["alone"])),
        alone_combined=seconds("combined"),
        independent=seconds("independent"),
        weak=share("alone"),
        strong=share("combined", workers) if "combined" in samples else None,
        communicating=1 - share("independent").value if "independent" in samples else None,
    ), missing


def _on_every_batch(team: Team, workers: int) -> Callable[[], object] | None:
    """The plain step on all the workers' batches at once, if that fits."""
    step, drawn = team.step, zip(*(team.drawn(number, 0) for number in range(workers)), strict=True)
    try:
        x, labels = team.staged(*map(np.concatenate, drawn))
        run = partial(step.trainer.step, {step.logits[0]: labels}, x)
        run()
    except Exception as error:
        if not is_out_of_memory(step.case.adapter, error):
            raise
        return None
    return run
