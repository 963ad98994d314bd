"""What a test's first process spends on checking, and what each later one does.

python -m experiments.later_processes [WORD ...]

Each case is checked, staged for timing and checked again, with no timing between. A pass is one
call of the model's first layer. A first run, which is not reported, does the importing and
compiling, since all run in this one process. WORDs choose cases by their names.
"""

import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional

from pytest_dlbench import Dim, Input, frameworks, optimizers
from pytest_dlbench.benchmark import models
from pytest_dlbench.benchmark.calls.call import Call
from pytest_dlbench.benchmark.process_state import process_state
from pytest_dlbench.benchmark.settings import BenchmarkSettings
from pytest_dlbench.benchmark.subject import Subject
from pytest_dlbench.benchmark.subjects.call import CallSubject
from pytest_dlbench.benchmark.subjects.optimizer import OptimizerSubject
from pytest_dlbench.checks import AnswerDigests
from pytest_dlbench.settings import Cell

SEED = 1


class Cases:
    """Makes each subject afresh, as a process does, and counts its passes."""

    def __init__(self) -> None:
        self.passes = 0

    def counted(self, model: torch.nn.Module) -> torch.nn.Module:
        def count(*_: Any) -> None:
            self.passes += 1

        first_layer = next(one for one in model.modules() if list(one.parameters(recurse=False)))
        first_layer.register_forward_hook(count)
        return model

    def llama(self, recipe: optimizers.Recipe | None = None) -> Subject:
        import transformers

        config = transformers.LlamaConfig(
            vocab_size=2000,
            hidden_size=128,
            intermediate_size=352,
            num_hidden_layers=4,
            num_attention_heads=4,
        )
        model = self.counted(transformers.LlamaForCausalLM(config))  # type: ignore[no-untyped-call]
        tokens = Input(Dim("batch", 2), Dim("seq", 32), integers=2000)
        return CallSubject(Call(model, [tokens], recipe=recipe))

    def mobilenet(self) -> Subject:
        import timm

        model = self.counted(timm.create_model("mobilenetv3_small_050", num_classes=10))
        return CallSubject(Call(model, [Input(Dim("batch", 4), 3, 64, 64, grad=False)]))


def from_zoo(name: str) -> Subject:
    return CallSubject(Call(models.find(name, Path(), None), []))


def large_kernel() -> Subject:
    def reference(x: torch.Tensor) -> torch.Tensor:
        return x * torch.sigmoid(x)

    x = Input(Dim("rows", 2048), Dim("width", 4096))
    return CallSubject(Call(functional.silu, [x], reference=reference))


def cpu_seconds(make: Callable[[], Subject], settings: BenchmarkSettings) -> float:
    settings.adapter.seed(0)
    subject = make()
    start = time.process_time()
    settings = subject.adjusted(replace(settings, shared_checks={}))
    with process_state(settings), ExitStack() as cleanup:
        checked = subject.checked(settings, cleanup)
        checked.workloads()
        checked.check_again()
    return time.process_time() - start


def main() -> None:
    cases = Cases()
    adam = optimizers.Recipe(optimizers.Adam(0.001))
    table: list[tuple[str, str, str, str, Callable[[], Subject]]] = [
        ("optimizer", "torch", "fp32", "train", lambda: OptimizerSubject(adam)),
        ("large kernel", "torch", "fp32", "backward", large_kernel),
        ("zoo alexnet_cifar", "jax", "fp32", "backward", lambda: from_zoo("alexnet_cifar")),
        ("zoo alexnet_cifar", "tensorflow", "fp32", "train", lambda: from_zoo("alexnet_cifar")),
    ]
    if find_spec("transformers"):
        for phase in ("forward", "backward", "train", "decode"):
            table.append(("transformers Llama", "torch", "fp32", phase, cases.llama))
        table.append(("transformers Llama", "torch", "bf16", "backward", cases.llama))
        table.append(
            ("transformers Llama, Adam", "torch", "fp32", "train", lambda: cases.llama(adam))
        )
    if find_spec("timm"):
        for phase in ("forward", "backward", "train"):
            table.append(("timm MobileNet v3", "torch", "fp32", phase, cases.mobilenet))
    for model, framework, precision, phase, make in table:
        name = f"{model}, {framework} {precision} {phase}"
        if sys.argv[1:] and not any(word in name for word in sys.argv[1:]):
            continue
        cell = Cell(framework, "cpu", precision, phase)
        first = BenchmarkSettings(
            frameworks.load(framework), cell, [phase], SEED, digests=AnswerDigests([])
        )
        later = replace(first, is_first_process=False, full_check=False)
        cpu_seconds(make, replace(first, digests=AnswerDigests()))
        figures = []
        for label in ("first", "later", "later with unknown answers"):
            settings = first
            if label != "first":
                known = first.digests.own if label == "later" else []
                settings = replace(later, digests=AnswerDigests(known))
            cases.passes = 0
            seconds = cpu_seconds(make, settings)
            passes = f" ({cases.passes} passes)" if cases.passes else ""
            figures.append(f"{label} {seconds:.2f} s{passes}")
        print(f"{name}: {', '.join(figures)}", flush=True)


if __name__ == "__main__":
    main()
