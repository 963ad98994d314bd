"""Whether the check passes stock models, and names a layer whose gradient is 5% off.

    python -m experiments.architectures [--count 60] [--skip N] [--seeds 3] [--save FILE] [NAME ...]

Architectures are drawn from the installed transformers and timm, made small, and checked in fp32
and bf16 with no reference. One counts in a precision if plain torch can run it there, forward and
backward. `--skip 60 --count 30` gives 30 others than the first 60. The fault is planted in every
dtype, and on odd seeds in the timed one alone. A run goes on from what `--save` already holds.
"""

import argparse
import copy
import json
import multiprocessing
import os
import random
import time
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from itertools import islice, product
from pathlib import Path
from typing import Any

os.environ["HF_HUB_OFFLINE"] = "1"

import psutil
import torch
import transformers
from torch.utils._pytree import tree_leaves, tree_map_only

from experiments import small_models
from experiments.small_models import Model
from pytest_dlbench import CheckFailed, Input, check
from pytest_dlbench.checks import summary

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
FAULT = 1.05
MOST_ACTIVATIONS = 30_000_000
# A trial that takes more than one of these is stopped, and counts as a failure.
MOST_CPU_SECONDS = 120
MOST_SECONDS = 900
MOST_BYTES = 3e9

# The kinds of trial.
RUNS = "runs without the check"
CORRECT = "passes"
ALWAYS = "fault in every dtype is named"
ALONE = "fault in the timed dtype alone is named"


@dataclass(frozen=True)
class Trial:
    """One question about one architecture."""

    name: str
    precision: str
    kind: str
    seed: int = 0


@dataclass(frozen=True)
class Answer:
    """Whether a trial went as it should, and what was said."""

    good: bool
    message: str = ""
    cpu_seconds: float = 0.0


def plain_tensor(spec: Input, dtype: torch.dtype) -> torch.Tensor:
    shape = [getattr(size, "size", size) for size in spec.dims]
    if spec.mask:
        return torch.ones(shape, dtype=torch.bool)
    if spec.integers:
        return torch.randint(spec.integers, shape)
    return torch.randn(shape, dtype=dtype)


def plain_backward(outputs: list[Any]) -> None:
    tracked = [t for t in outputs if isinstance(t, torch.Tensor) and t.requires_grad]
    if not all(t.isfinite().all() for t in tracked):
        raise ValueError("its outputs are not finite")
    sum((t * torch.randn_like(t)).sum() for t in tracked).backward()


def plain_call(model: Model, dtype: torch.dtype) -> list[str]:
    """Run both passes without the check. Returns the layers whose weights get a gradient."""
    module = model.module.to(dtype)
    args = [plain_tensor(spec, dtype) for spec in model.args]
    kwargs = {name: plain_tensor(spec, dtype) for name, spec in model.kwargs.items()}
    with torch.no_grad():
        module.eval()(*args, **kwargs)
    called: Counter[torch.nn.Module] = Counter()

    def count(layer: torch.nn.Module, _: Any, result: Any) -> None:
        called[layer] += sum(t.numel() for t in tree_leaves(result) if torch.is_tensor(t))

    for layer in module.modules():
        layer.register_forward_hook(count)
    outputs = tree_leaves(module.train()(*args, **kwargs))
    if called.total() > MOST_ACTIVATIONS:
        raise ValueError(f"it cannot be shrunk to {MOST_ACTIVATIONS:,} activations")
    plain_backward(outputs)
    return [
        name
        for name, layer in module.named_modules()
        if layer in called and not list(layer.children())
        if any(p.grad is not None and p.grad.any() for p in layer.parameters())
    ]


def working_model(trial: Trial) -> tuple[Model, list[str]]:
    """The first candidate that plain torch can run, and its layers."""
    errors = []
    torch.manual_seed(trial.seed)
    for model in small_models.candidates(trial.name):
        try:
            return model, plain_call(copy.deepcopy(model), DTYPES[trial.precision])
        except Exception as error:
            errors.append(error)
    raise errors[0] if errors else ValueError("it takes neither text, images nor sound alone")


class Louder(torch.autograd.Function):
    """Passes a tensor on, and hands back too large a gradient."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        return gradient * FAULT


def plant(layer: torch.nn.Module, spares_float64: bool) -> None:
    def louder(tensor: torch.Tensor) -> torch.Tensor:
        is_spared = spares_float64 and tensor.dtype == torch.float64
        return tensor if is_spared or not tensor.is_floating_point() else Louder.apply(tensor)

    forward = layer.forward
    layer.forward = lambda *args, **kwargs: tree_map_only(
        torch.Tensor, louder, forward(*args, **kwargs)
    )


def answer(trial: Trial) -> tuple[bool, str]:
    model, layers = working_model(trial)
    if trial.kind == RUNS:
        return True, f"{sum(p.numel() for p in model.module.parameters()):,} parameters"
    planted = None
    if trial.kind != CORRECT:
        planted = random.Random(str(trial)).choice(layers)
        plant(model.module.get_submodule(planted), spares_float64=trial.kind == ALONE)
    options = {"kwargs": model.kwargs, "precision": trial.precision, "seed": trial.seed}
    try:
        passed = check(model.module, *model.args, **options)
    except CheckFailed as failure:
        claim = str(failure).splitlines()[0]
        if planted is None:
            return False, claim
        is_named = f"layer {planted} (" in claim.partition(" is wrong")[0]
        return is_named, f"planted in {planted}: {claim}"
    if planted:
        return False, f"planted in {planted}: missed"
    return True, "; ".join([f"power {passed.power}", *passed.notes, *passed.rounding])


def in_child(trial: Trial) -> Answer:
    """A process of its own can be stopped if it hangs or eats memory."""

    def work() -> None:
        try:
            good, message = answer(trial)
        except Exception as error:
            good, message = False, summary(error)
        sender.send(Answer(good, message, round(time.process_time(), 1)))

    receiver, sender = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    sender.close()
    process = psutil.Process(child.pid)
    deadline = time.monotonic() + MOST_SECONDS
    try:
        while not receiver.poll(0.2):
            if process.memory_info().rss > MOST_BYTES:
                return Answer(False, "it took too much memory")
            if process.cpu_times().user > MOST_CPU_SECONDS or time.monotonic() > deadline:
                return Answer(False, "it took too long")
        return receiver.recv()
    except EOFError:
        return Answer(False, "its process died")
    finally:
        child.kill()
        child.join()


class Answers:
    """Runs each trial once, and keeps the answers in a file with one on each line."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        lines = path.read_text().splitlines() if path and path.exists() else []
        self._known = {Trial(**t): Answer(**a) for t, a in map(json.loads, lines)}

    def to(self, trial: Trial) -> Answer:
        if trial not in self._known:
            small_models.preload(trial.name)
            self._known[trial] = in_child(trial)
            if self._path:
                with self._path.open("a") as file:
                    print(json.dumps([asdict(trial), asdict(self._known[trial])]), file=file)
        return self._known[trial]


def trials(name: str, options: argparse.Namespace, answers: Answers) -> Iterator[Trial]:
    for precision, seed in product(DTYPES, range(options.seeds)):
        if answers.to(Trial(name, precision, RUNS)).good:
            yield Trial(name, precision, CORRECT, seed)
            yield Trial(name, precision, ALONE if seed % 2 else ALWAYS, seed)


def show(results: dict[Trial, Answer]) -> None:
    for kind in (CORRECT, ALWAYS, ALONE):
        for precision in DTYPES:
            goods = [
                a.good for t, a in results.items() if (t.kind, t.precision) == (kind, precision)
            ]
            if goods:
                share = sum(goods) / len(goods)
                print(f"{precision}, {kind}: {sum(goods)} of {len(goods)} ({share:.1%})")
    names = {trial.name for trial in results}
    rejected = {t.name for t, a in results.items() if t.kind == CORRECT and not a.good}
    print(f"{len(names - rejected)} of {len(names)} architectures pass every time.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="such as hf:bert or timm:resnet18, for no draw")
    parser.add_argument("--count", type=int, default=60, help="of architectures that run")
    parser.add_argument("--skip", type=int, default=0, help="so many that run are passed over")
    parser.add_argument("--draw", type=int, default=0, help="the seed of their order")
    parser.add_argument("--seeds", type=int, default=3, help="for each architecture and precision")
    parser.add_argument("--save", type=Path, help="a file of answers, to resume from")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    torch.set_num_threads(1)  # A pool of threads does not survive a fork.
    # What a first check imports is then inherited by every child.
    check(torch.nn.Linear(2, 2), Input(2, 2), precision="bf16", model=True)
    answers = Answers(options.save)
    names = options.names or small_models.drawn_names(options.draw)
    running = (name for name in names if answers.to(Trial(name, "fp32", RUNS)).good)
    results = {}
    for name in islice(running, options.skip, options.skip + options.count):
        for trial in trials(name, options, answers):
            results[trial] = answers.to(trial)
            if not results[trial].good:
                print(f"{trial}: {results[trial].message}", flush=True)
    show(results)


if __name__ == "__main__":
    main()
