"""Declares the command-line options, and parses their values. `options.py` reads them."""

import argparse
import math
import re

import pytest

from pytest_dlbench.plugin.options import DEFAULT_RANK_TIMEOUT, DEFAULT_TIMEOUT
from pytest_dlbench.settings import CACHES, STORAGE, fraction

_AXIS_EXAMPLES = {
    "framework": "torch, tensorflow, jax, onnxruntime",
    "device": "cpu, cuda0, cuda (every GPU)",
    "precision": "fp32, tf32, fp16, bf16, autocast",
    "phase": "forward, backward, train, prefill, decode",
    "mode": "eager, compile, function, xla, jit, graph",
}


def add_options(parser: pytest.Parser) -> None:
    _add_general(parser)
    _add_models(parser)
    _add_devices(parser)
    _add_ranks(parser)
    _add_gate(parser)


def _add_general(parser: pytest.Parser) -> None:
    option = parser.getgroup("dlbench", "checked deep-learning benchmarks").addoption
    for axis, example in _AXIS_EXAMPLES.items():
        option(
            f"--dl-{axis}",
            action="extend",
            type=_parse_names,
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
    option("--dl-seed", type=_parse_seed, metavar="N", help="Seed the check, to replay a failure.")
    option(
        "--dl-storage",
        default=STORAGE,
        metavar="DIR",
        help="Where each run's results are written. Default: %(default)s.",
    )
    option(
        "--dl-markdown",
        metavar="FILE",
        help="Append the tables of results, and any verdicts, to this file as Markdown.",
    )
    option(
        "--dl-max-time",
        type=_parse_seconds,
        metavar="SECONDS",
        help="The budget for sampling one benchmark. Default: 1, or 0.2 at the quick size.",
    )
    option(
        "--dl-target",
        type=_parse_fraction,
        default=0.01,
        metavar="PERCENT",
        help="Stop sampling once the median is known this closely. Default: 1%%.",
    )
    option(
        "--dl-threads",
        type=_parse_counts,
        metavar="N[,N]",
        help="CPU threads. Several counts make a test of each. Default: the framework's own.",
    )
    option(
        "--dl-allocator",
        choices=("pinned", "system"),
        default="pinned",
        help="pinned (the default) keeps glibc from returning memory between calls.",
    )


def _add_models(parser: pytest.Parser) -> None:
    option = parser.getgroup("dlbench-models", "dlbench's models").addoption
    option(
        "--dl-model",
        action="extend",
        type=_parse_names,
        default=[],
        metavar="NAME[,NAME]",
        help="Run only this model: one of the zoo, of torchvision or of Keras Applications, "
        "hf:NAME_OR_FOLDER, timm:NAME, an import path such as nets:build, or an .onnx file.",
    )
    option(
        "--dl-input",
        type=_parse_shape,
        metavar="3x224x224",
        help="One sample for your own model, an .onnx file, or one of hf: or timm:.",
    )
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
        type=_parse_seconds,
        metavar="SECONDS",
        help="Also run the tests marked sustained=, each for this long with no pause.",
    )


def _add_ranks(parser: pytest.Parser) -> None:
    option = parser.getgroup("dlbench-ranks", "dlbench's distributed tests").addoption
    option(
        "--dl-ranks", type=_parse_counts, metavar="N[,N]", help="Use these counts of ranks instead."
    )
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
        type=_parse_fraction,
        metavar="PERCENT",
        help="Default: 5%% side by side, and from stored numbers the least that they can decide.",
    )
    option(
        "--dl-max-memory-growth", type=_parse_fraction, metavar="PERCENT", help="Default: no limit."
    )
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
    option(
        "--dl-processes",
        type=_parse_count,
        metavar="N",
        help="Measure each test in N worker processes. A crash or hang then fails one test only. "
        "Default: 3 with --dl-save, and otherwise none.",
    )
    option(
        "--dl-fresh-workers",
        action="store_true",
        help="Start each worker as a new interpreter. By default, workers are forked where that "
        "is safe.",
    )
    option(
        "--dl-timeout",
        type=_parse_seconds,
        metavar="SECONDS",
        help="How long a worker may take over one step before it counts as hung. "
        f"Default: {DEFAULT_TIMEOUT:g}, or {DEFAULT_RANK_TIMEOUT:g} for ranks.",
    )


def _parse_names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def _parse_seed(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**32:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 to 2**32 - 1")
    return int(text)


def _parse_count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def _parse_counts(text: str) -> list[int]:
    return list(dict.fromkeys(map(_parse_count, _parse_names(text))))


def _parse_shape(text: str) -> tuple[int, ...]:
    return tuple(map(_parse_count, re.split(r"\s*[xX×,]\s*", text.strip())))


def _parse_fraction(text: str) -> float:
    try:
        return fraction(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _parse_seconds(text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not 0 < number < math.inf:
        raise argparse.ArgumentTypeError(f"expected a positive number of seconds, not {text!r}")
    return number
