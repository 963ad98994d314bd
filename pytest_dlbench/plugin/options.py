"""The command-line options."""

import argparse
import math
import os
import re
from pathlib import Path

import pytest

from pytest_dlbench.settings import CACHES, STORAGE, fraction, usable_cores

# Each fixture of the matrix, and the word for it in options and messages.
AXES = {
    "dl_framework": "framework",
    "dl_device": "device",
    "dl_precision": "precision",
    "dl_phase": "phase",
    "dl_mode": "mode",
}

# As it was before any conftest or test module could change it, which is what a worker starts with.
ENVIRONMENT = pytest.StashKey[dict[str, str]]()
_BASELINE_PROCESSES = 3
_TIMEOUT, _RANK_TIMEOUT = 600.0, 60.0


def add(parser: pytest.Parser) -> None:
    option = parser.getgroup("dlbench", "checked deep-learning benchmarks").addoption
    examples = (
        "torch, tensorflow, jax, onnxruntime",
        "cpu, cuda0, cuda (every GPU)",
        "fp32, tf32, fp16, bf16, autocast",
        "forward, backward, train",
        "eager, compile, function, xla, jit, graph",
    )
    for axis, example in zip(AXES.values(), examples, strict=True):
        option(
            f"--dl-{axis}",
            action="extend",
            type=_names,
            default=[],
            metavar="NAME[,NAME]",
            help=f"Run only this {axis}: {example}. It is an error if it is absent.",
        )
    option(
        "--dl-size",
        choices=("quick", "full"),
        help="The shipped suite's sizes. Default: quick on a CPU, full on a GPU.",
    )
    option("--dl-check-only", action="store_true", help="Check, and time nothing.")
    option("--dl-seed", type=_seed, metavar="N", help="Seed the check, to replay a failure.")
    option(
        "--dl-storage",
        default=STORAGE,
        metavar="DIR",
        help="Where each run's results are written. Default: %(default)s.",
    )
    option(
        "--dl-max-time",
        type=_seconds,
        metavar="SECONDS",
        help="The budget for sampling one benchmark. Default: 1, or 0.2 at the quick size.",
    )
    option(
        "--dl-target",
        type=_fraction,
        default=0.01,
        metavar="PERCENT",
        help="Stop sampling once the median is known this closely. Default: 1%%.",
    )
    option(
        "--dl-threads",
        type=_counts,
        metavar="N[,N]",
        help="CPU threads. Several counts make a test of each. Default: the framework's own.",
    )
    option(
        "--dl-allocator",
        choices=("pinned", "system"),
        default="pinned",
        help="pinned (the default) keeps glibc from returning memory between calls.",
    )
    _add_models(parser)
    _add_devices(parser)
    _add_ranks(parser)
    _add_gate(parser)


def _add_models(parser: pytest.Parser) -> None:
    option = parser.getgroup("dlbench-models", "dlbench's models").addoption
    option(
        "--dl-model",
        action="extend",
        type=_names,
        default=[],
        metavar="NAME[,NAME]",
        help="Run only this model: one of the zoo, of torchvision or of Keras Applications, "
        "an import path such as nets:build, or an .onnx file.",
    )
    option("--dl-input", type=_shape, metavar="3x224x224", help="One sample for your own model.")
    option(
        "--dl-data",
        action="append",
        default=[],
        metavar="NAME[=PATH]",
        help="Run only what trains on this: digits, pydoc or synthetic, or with its path mnist, "
        "fashion_mnist, cifar10, cifar100, ptb, image_folder or imagenet.",
    )
    option("--dl-all", action="store_true", help="Also run what is outside the default selection.")
    option("--dl-layers", action="store_true", help="Also time each layer within a model.")
    option("--dl-trace", metavar="DIR", help="Save the framework's profile of one call there.")


def _add_devices(parser: pytest.Parser) -> None:
    option = parser.getgroup("dlbench-devices", "dlbench's devices").addoption
    option(
        "--dl-cache",
        choices=CACHES,
        help="On a GPU: flush L2 before each call, leave it, or replay a CUDA graph. "
        "Default: cold for layers, and warm for models.",
    )
    option("--dl-energy", action="store_true", help="On a GPU, also measure a call's energy.")
    option(
        "--dl-sustain",
        type=_seconds,
        metavar="SECONDS",
        help="Also run the tests marked sustained=, each for this long with no pause.",
    )


def _add_ranks(parser: pytest.Parser) -> None:
    option = parser.getgroup("dlbench-ranks", "dlbench's distributed tests").addoption
    option("--dl-ranks", type=_counts, metavar="N[,N]", help="Use these counts of ranks instead.")
    option("--dl-hosts", metavar="FILE", help="Start the ranks on these hosts: HOST[:RANKS] lines.")
    option(
        "--dl-ssh",
        default="ssh -o BatchMode=yes",
        metavar="COMMAND",
        help="What runs a command on a host. Default: %(default)s.",
    )
    option(
        "--dl-open-ports",
        action="store_true",
        help="Run MPI and TensorFlow locally even where they cannot be kept to loopback.",
    )


def _add_gate(parser: pytest.Parser) -> None:
    option = parser.getgroup("dlbench-gate", "dlbench's regression gate and workers").addoption
    option("--dl-save", metavar="NAME", help="Keep this run as a baseline, if it passes.")
    option("--dl-compare", metavar="NAME", help="Fail tests that are slower than this baseline.")
    option(
        "--dl-against",
        metavar="REV|PYTHON",
        help="Fail tests that are slower than at this commit, or in this other environment.",
    )
    option(
        "--dl-max-slowdown",
        type=_fraction,
        metavar="PERCENT",
        help="Default: 5%% side by side, and from stored numbers the least that they can decide.",
    )
    option("--dl-max-memory-growth", type=_fraction, metavar="PERCENT", help="Default: no limit.")
    option(
        "--dl-strict",
        action="store_true",
        help="Also fail on what is inconclusive, not comparable or missing.",
    )
    option(
        "--dl-stored",
        action="store_true",
        help="Use the baseline's stored numbers, even if its commit could be run.",
    )
    option("--dl-build", metavar="COMMAND", help="Run this in a copy of each revision first.")
    option("--dl-at", help=argparse.SUPPRESS)  # For `dlbench bisect`: a commit as the new side.
    option("--dl-markdown", metavar="FILE", help="Append the verdicts to this file, as Markdown.")
    option(
        "--dl-processes",
        type=_count,
        metavar="N",
        help="Measure each test in N worker processes. A crash or hang then fails one test only. "
        "Default: 3 with --dl-save, and otherwise none.",
    )
    option(
        "--dl-timeout",
        type=_seconds,
        metavar="SECONDS",
        help="How long a worker may take over one step before it counts as hung. "
        f"Default: {_TIMEOUT:g}, or {_RANK_TIMEOUT:g} for ranks.",
    )


def timing_is_off(config: pytest.Config) -> str | None:
    """The reason, if this run times nothing."""
    from pytest_dlbench.plugin import pytest_benchmark_internals

    if config.getoption("dl_check_only"):
        return "--dl-check-only"
    if not pytest_benchmark_internals.is_disabled(config):
        return None
    if config.getoption("benchmark_disable"):
        return "--benchmark-disable"
    return "xdist runs tests side by side"


def gates(config: pytest.Config) -> bool:
    return any(config.getoption(name) is not None for name in ("dl_against", "dl_compare"))


def processes(config: pytest.Config) -> int | None:
    """The least that measure each test. A baseline must not rest on one bad moment."""
    saves = config.getoption("dl_save") and os.name == "posix"
    return config.getoption("dl_processes") or (_BASELINE_PROCESSES if saves else None)


def uses_workers(config: pytest.Config) -> bool:
    return gates(config) or processes(config) is not None


def needs_code_snapshot(config: pytest.Config) -> bool:
    """Whether the run's numbers stand for one state of the code: in a gate, or as a baseline."""
    return gates(config) or bool(config.getoption("dl_save") and uses_workers(config))


def times_plain_benchmarks(config: pytest.Config) -> bool:
    """Whether tests of pytest-benchmark's own fixture go to workers too. A sweep has none."""
    return needs_code_snapshot(config) and not config.getoption("dl_sweep", None)


def timeout(config: pytest.Config) -> float:
    return config.getoption("dl_timeout") or _TIMEOUT


def rank_timeout(config: pytest.Config) -> float:
    return config.getoption("dl_timeout") or _RANK_TIMEOUT


def folder(config: pytest.Config, option: str) -> Path:
    given: Path = config.invocation_params.dir / os.path.expanduser(config.getoption(option))
    return given.resolve()


def storage(config: pytest.Config) -> Path:
    return folder(config, "dl_storage")


def seed(config: pytest.Config) -> int:
    if config.getoption("dl_seed") is None:
        config.option.dl_seed = int.from_bytes(os.urandom(2), "big")
    return int(config.option.dl_seed)


def single_thread_count(config: pytest.Config) -> int | None:
    counts: list[int] = config.getoption("dl_threads") or []
    return counts[0] if len(counts) == 1 else None


def offered_threads(config: pytest.Config) -> int:
    """What the environment and the machine give to code that sets no count."""
    asked = config.stash.get(ENVIRONMENT, os.environ).get("OMP_NUM_THREADS", "")
    return int(asked) if asked.isdecimal() else usable_cores()


def named(config: pytest.Config) -> dict[str, list[str]]:
    """By axis, the values that were asked for by name."""
    return {axis: config.getoption(f"dl_{axis}") for axis in AXES.values()}


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def _seed(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**32:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 to 2**32 - 1")
    return int(text)


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def _counts(text: str) -> list[int]:
    return list(dict.fromkeys(map(_count, _names(text))))


def _shape(text: str) -> tuple[int, ...]:
    return tuple(map(_count, re.split(r"\s*[xX×,]\s*", text.strip())))


def _fraction(text: str) -> float:
    try:
        return fraction(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _seconds(text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not 0 < number < math.inf:
        raise argparse.ArgumentTypeError(f"expected a positive number of seconds, not {text!r}")
    return number
