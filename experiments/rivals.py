"""Whether the speed-ups of a race with three rivals agree with those of races with one.

    python -m experiments.rivals

Each rival is also raced alone a second time, which shows how often two like races disagree on this
machine. Run nothing else on it meanwhile.
"""

import argparse
import math
import statistics

import torch
import torch.nn.functional as F

from pytest_dlbench import Input, frameworks
from pytest_dlbench.benchmark.calls.call import Call
from pytest_dlbench.benchmark.run import run
from pytest_dlbench.benchmark.settings import BenchmarkSettings
from pytest_dlbench.benchmark.subjects.call import CallSubject
from pytest_dlbench.report import units
from pytest_dlbench.results.records import Estimate
from pytest_dlbench.settings import Cell, TimingSettings


def plain_attention(q, k, v):
    return (q @ k.mT / math.sqrt(q.shape[-1])).softmax(-1) @ v


def einsum_attention(q, k, v):
    scores = torch.einsum("bhqd,bhkd->bhqk", q, k) / math.sqrt(q.shape[-1])
    return torch.einsum("bhqk,bhkd->bhqd", scores.softmax(-1), v)


SOFTMAX = {
    "by hand": lambda x: (e := (x - x.amax(-1, True)).exp()) / e.sum(-1, True),
    "logsumexp": lambda x: (x - x.logsumexp(-1, True)).exp(),
    "log_softmax": lambda x: x.log_softmax(-1).exp(),
}
ATTENTION = {
    "plain": plain_attention,
    "einsum": einsum_attention,
    "by sample": lambda *qkv: torch.stack(
        [plain_attention(*one) for one in zip(*qkv, strict=True)]
    ),
}
PRODUCT = {
    "einsum": lambda a, b: torch.einsum("mk,kn->mn", a, b),
    "transposed": lambda a, b: (b.T @ a.T).T,
    "halves": lambda a, b: torch.cat([half @ b for half in a.chunk(2)]),
}
CASES = {
    **{
        f"softmax {rows}": (lambda x: x.softmax(-1), [Input(rows, 1024)], SOFTMAX)
        for rows in (8, 256, 4096)
    },
    **{
        f"attention {n}": (F.scaled_dot_product_attention, [Input(2, 4, n, 64)] * 3, ATTENTION)
        for n in (32, 256)
    },
    **{f"product {n}": (torch.mm, [Input(n, n)] * 2, PRODUCT) for n in (32, 512)},
}


def speedups(fn, inputs, rivals, budget: float) -> dict[str, Estimate]:
    cell = Cell("torch", "cpu", "fp32", "forward")
    timing = TimingSettings(max_time=budget)
    settings = BenchmarkSettings(
        frameworks.load("torch"), cell, ["forward"], 0, timing, full_check=False
    )
    result = run(CallSubject(Call(fn, inputs, rival=rivals)), settings)
    return {rival.name: rival.speedup for rival in result.timing.rivals}


def overlap(one: Estimate, other: Estimate) -> bool:
    return one.low <= other.high and other.low <= one.high


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget", type=float, default=TimingSettings.max_time, help="seconds")
    budget = parser.parse_args().budget
    pairs = {"three rivals against one": [], "one against one again": []}
    for case, (fn, inputs, rivals) in CASES.items():
        together = speedups(fn, inputs, rivals, budget)
        for name, rival in rivals.items():
            alone, again = (speedups(fn, inputs, {name: rival}, budget)[name] for _ in range(2))
            print(case, name, *map(units.short_ratio, (together[name], alone, again)), sep=" | ")
            pairs["three rivals against one"].append((together[name], alone))
            pairs["one against one again"].append((again, alone))
    for label, found in pairs.items():
        gaps = [abs(one.value / other.value - 1) for one, other in found]
        print(
            f"{label}: {sum(overlap(*pair) for pair in found)} of {len(found)} overlap, "
            f"median gap {statistics.median(gaps):.1%}, largest {max(gaps):.1%}"
        )


if __name__ == "__main__":
    main()
