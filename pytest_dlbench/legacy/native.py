"""A row that one of dlbench's own frameworks runs."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pytest_dlbench import datasets, frameworks, schemes, zoo
from pytest_dlbench.benchmark import models
from pytest_dlbench.datasets import Data
from pytest_dlbench.datasets.in_memory import require_digits
from pytest_dlbench.errors import CannotRun
from pytest_dlbench.legacy.rows import SweepJob

# What "the whole data set" is for synthetic data: MNIST's, CIFAR's, PTB's or else ImageNet's size.
_SAMPLES = {
    "fcn5": 60_000,
    "alexnet_cifar": 50_000,
    "resnet56": 50_000,
    "lstm": 29_049,
    "gpt2": 907,
    "llama": 907,
    "moe": 907,
}
_IMAGENET_SAMPLES = 1_281_167
_USUAL_DATA = {
    "fcn5": "mnist",
    "alexnet_cifar": "cifar10",
    "resnet56": "cifar10",
    "lstm": "ptb",
    "gpt2": "ptb",
    "llama": "ptb",
    "moe": "ptb",
}
_SCHEMES = {"torch": schemes.Ddp(), "tensorflow": schemes.MultiWorkerMirrored()}


def data_for(job: SweepJob, synthetic: bool | None, named: Sequence[Data]) -> Data:
    """The first data set that was named and suits the network. With none named, one at hand."""
    entry = zoo.MODELS[job.model]
    takes_tokens = entry.describe().vocabulary is not None
    offered = named or [datasets.named("digits"), datasets.named("pydoc")]
    suited = [data for data in offered if data.suits(entry.full[1:], takes_tokens)]
    real = [data for data in suited if data.kind != "synthetic"]
    if synthetic is None:
        synthetic = bool(suited) and not real
    if synthetic:
        return datasets.synthetic(_SAMPLES.get(job.model, _IMAGENET_SAMPLES))
    if not real:
        usual = _USUAL_DATA.get(job.model, "imagenet")
        raise CannotRun(
            f"--data names no real data that {job.network} takes. Add --data {usual}=PATH"
        )
    if real[0].name == "digits":
        require_digits()
    return real[0]


def is_parallel(job: SweepJob) -> bool:
    return len(job.devices) > 1 or job.host_file is not None


def scheme(framework: str) -> schemes.Scheme:
    return _SCHEMES[framework]


def devices(job: SweepJob, framework: str) -> list[str]:
    """The job's devices, as test ids name them. Raises `CannotRun` if one is absent."""
    present = frameworks.load(framework).devices()
    wanted = ["cpu" if job.on_cpu else f"cuda{index}" for index in job.devices]
    if absent := [device for device in wanted if device not in present]:
        raise CannotRun(f"{framework} sees no {absent[0]}, only {', '.join(present)}")
    if is_parallel(job) and framework not in _SCHEMES:
        raise CannotRun(f"{framework} does not run on several devices here")
    return wanted


def arguments(job: SweepJob, data: Data) -> dict[str, Any]:
    """Those of `dlbench.fit` or `dlbench.scheme`. The network keeps its momentum and clipping."""
    model = replace(models.find(job.model, Path(), None), quick=False)
    if data.name == "cifar100":
        model = model.with_classes(100)
    recipe = zoo.MODELS[job.model].recipe
    optimizer = replace(recipe.optimizer, learning_rate=job.learning_rate)
    return {
        "model": model,
        "data": data,
        "recipe": replace(recipe, optimizer=optimizer),
        "batch": job.batch,
        "epochs": job.epochs,
        "epoch_size": job.epoch_size if job.epoch_size > 0 else None,
    }
