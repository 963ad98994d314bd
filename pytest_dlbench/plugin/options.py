"""The command-line options."""

import argparse
import math

import pytest

# Each fixture of the matrix, and the word for it in options and messages.
AXES = {
    "dl_framework": "framework",
    "dl_device": "device",
    "dl_precision": "precision",
    "dl_phase": "phase",
}


def add(parser: pytest.Parser) -> None:
    option = parser.getgroup("dlbench", "checked deep-learning benchmarks").addoption
    examples = (
        "torch, tensorflow",
        "cpu, cuda0, cuda (every GPU)",
        "fp32, tf32, fp16, bf16",
        "forward, backward",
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
        default=".benchmarks/dlbench",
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
        type=_percentage,
        default=0.01,
        metavar="PERCENT",
        help="Stop sampling once the median is known this closely. Default: 1%%.",
    )
    option(
        "--dl-threads", type=_count, metavar="N", help="CPU threads. Default: the framework's own."
    )
    option(
        "--dl-allocator",
        choices=("pinned", "system"),
        default="pinned",
        help="pinned (the default) keeps glibc from returning memory between calls.",
    )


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


def _positive(text: str, expected: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not 0 < number < math.inf:
        raise argparse.ArgumentTypeError(f"expected {expected}")
    return number


def _seconds(text: str) -> float:
    return _positive(text, f"a positive number of seconds, such as 0.5, not {text!r}")


def _percentage(text: str) -> float:
    # A bare 0.5 could mean half a percent or half.
    number = text[:-1] if text.endswith("%") else ""
    return _positive(number, f"a percentage with its sign, such as 2%, not {text!r}") / 100
