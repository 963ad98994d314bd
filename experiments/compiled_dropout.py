"""Checks and times models with dropout under `torch.compile`, as they ship and with faults.

    python -m experiments.compiled_dropout [--seeds N] [--only REGEX]

Each fault is there only when the model is compiled. Every model is really compiled, by Inductor.
"""

import argparse
import re
import time
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pytest_dlbench import CheckFailed, Dim, Input, frameworks
from pytest_dlbench.benchmark.calls.call import Call
from pytest_dlbench.benchmark.run import run
from pytest_dlbench.benchmark.settings import BenchmarkSettings
from pytest_dlbench.benchmark.subjects.call import CallSubject
from pytest_dlbench.settings import Cell, TimingSettings

RATE = 0.1
TOKENS = Input(Dim("batch", 2), Dim("seq", 16), integers=256)
ROWS = Input(Dim("batch", 16), 32)


def wrong_gradient(x: Tensor) -> Tensor:
    return F.dropout(x + 0.05 * (x - x.detach()), RATE)


def another_mask(x: Tensor) -> Tensor:
    y = F.dropout(x, RATE).detach()
    return y + (x - x.detach()) * (y != 0).flip(0) / (1 - RATE)


def wrong_rate(x: Tensor) -> Tensor:
    return F.dropout(x, 1.2 * RATE)


def drop_path(x: Tensor) -> Tensor:
    return x * (torch.rand(len(x), 1, dtype=x.dtype) + 1 - RATE).floor() / (1 - RATE)


class Block(nn.Module):
    def __init__(self, eager: Callable[..., Tensor], compiled: Callable[..., Tensor]) -> None:
        super().__init__()
        self.linear, self.eager, self.compiled = nn.Linear(32, 32), eager, compiled

    def forward(self, x: Tensor) -> Tensor:
        y = self.linear(x).relu()
        if self.training:
            y = self.compiled(y) if torch.compiler.is_compiling() else self.eager(y)
        return x + y


def blocks(eager: Callable[..., Tensor], third: Callable[..., Tensor] | None = None) -> Call:
    compiled = [third or eager if index == 2 else eager for index in range(7)]
    return Call(nn.Sequential(*(Block(eager, one) for one in compiled)), [ROWS])


def bert() -> Call:
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=256, num_hidden_layers=1, **sizes)
    return Call(transformers.BertModel(config), [TOKENS])


def trials() -> Iterator[tuple[str, Callable[[], Call], str, str]]:
    dropout = partial(F.dropout, p=RATE)
    for phase in ("backward", "train"):
        yield "bert", bert, phase, "fp32"
        yield "drop_path", partial(blocks, drop_path), phase, "fp32"
        for fault in (wrong_gradient, another_mask, wrong_rate):
            yield fault.__name__, partial(blocks, dropout, fault), phase, "fp32"
    yield "dropout", partial(blocks, dropout), "backward", "bf16"
    yield "dropout", partial(blocks, dropout), "backward", "autocast"


def outcome(call: Call, phase: str, precision: str, seed: int) -> str:
    cell = Cell("torch", "cpu", precision, phase, "compile")
    timing = TimingSettings(max_time=0.05)
    settings = BenchmarkSettings(frameworks.load("torch"), cell, [phase], seed, timing)
    try:
        run(CallSubject(call), settings)
    except CheckFailed as failed:
        return f"FAILED: {str(failed).splitlines()[0]}"
    return "checked and timed"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--only", default="")
    options = parser.parse_args()
    for name, build, phase, precision in trials():
        label = f"{name} {phase} {precision}"
        for seed in range(options.seeds if re.search(options.only, label) else 0):
            torch.manual_seed(seed)
            start = time.perf_counter()
            text = outcome(build(), phase, precision, seed)
            print(f"{label} seed {seed}: {text} ({time.perf_counter() - start:.0f} s)", flush=True)


if __name__ == "__main__":
    main()
