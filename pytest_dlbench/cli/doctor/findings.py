"""Each part of the examination."""

import math
import os
import platform
import statistics
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any

from pytest_dlbench import frameworks
from pytest_dlbench.cli.doctor.probes import apart
from pytest_dlbench.devices import driver, nvml
from pytest_dlbench.devices.driver import Unavailable
from pytest_dlbench.report import units
from pytest_dlbench.settings import FORMATS, usable_cores
from pytest_dlbench.workers.ranks import network
from pytest_dlbench.workers.ranks.layout import mpiexec

_WITH_CUDA = {
    "torch": "Install a build of torch with CUDA, for a CUDA that this driver supports.",
    "tensorflow": 'Run `pip install "tensorflow[and-cuda]"`.',
    "jax": 'Run `pip install "jax[cuda12]"`, or the same for your CUDA.',
}
_NOISE_PROCESSES = 8


@dataclass(frozen=True)
class Finding:
    """`is_problem` is for what is broken, and not for what is merely absent."""

    subject: str
    text: str
    advice: str = ""
    is_problem: bool = False


def system() -> Iterator[Finding]:
    python = f"Python {platform.python_version()} on {platform.system()} {platform.release()}"
    yield Finding("dlbench", f"{version('pytest-dlbench')}, {python}, {usable_cores()} cores")
    if not (find_spec("mpi4py") and mpiexec()):
        yield Finding(
            "MPI", "not installed", 'For its benchmarks: `pip install "pytest-dlbench[mpi]"`.'
        )
    if not network.is_available():
        advice = "Allow user namespaces, or run them with --dl-open-ports."
        yield Finding("ranks", "no private network, so MPI's and TensorFlow's are skipped", advice)


def _visible() -> list[str]:
    with suppress(Unavailable):
        return driver.uuids()
    return []


def gpus() -> Iterator[Finding]:
    visible = _visible()
    try:
        cards = nvml.every_card()
        yield Finding("driver", nvml.driver_version())
    except Unavailable as reason:
        if visible:
            advice = "In a container, set NVIDIA_DRIVER_CAPABILITIES=compute,utility."
            yield Finding("NVML", f"{reason}. Timing works, with no readings", advice)
        else:
            yield Finding("GPUs", f"none: {driver.why_no_gpu()}")
        return
    hidden = "CUDA_VISIBLE_DEVICES" in os.environ
    if cards and not visible:
        advice = (
            "Unset CUDA_VISIBLE_DEVICES to use them."
            if hidden
            else "Reinstall the driver, or start the container with --gpus all."
        )
        text = f"NVML has {len(cards)} and CUDA none: {driver.why_no_gpu()}"
        yield Finding("GPUs", text, advice, is_problem=not hidden)
    named = []
    for device in (f"cuda{ordinal}" for ordinal in range(len(visible))):
        try:
            named.append((device, nvml.card(device)))
        except Unavailable as reason:
            yield Finding(
                device, f"NVML does not know it ({reason}). Timing works, with no readings"
            )
    used = {_readings(card)[0].get("uuid") for _, card in named}
    others = [("not in use", card) for card in cards if _readings(card)[0].get("uuid") not in used]
    for subject, card in named + others:
        yield from _card(subject, card, brief=subject == "not in use")


def _readings(card: nvml.Card) -> tuple[dict[str, Any], dict[str, str]]:
    found, missing = {}, {}
    for name, read in card.readers.items():
        try:
            found[name] = read()
        except Unavailable as reason:
            missing[name] = str(reason).rpartition(": ")[2]
    return found, missing


def _card(subject: str, card: nvml.Card, brief: bool) -> Iterator[Finding]:
    found, missing = _readings(card)
    name = found.get("name", "a card") + ", a MIG slice" * card.is_slice
    what = f"{name} ({found.get('uuid', 'no UUID')})"
    lacks = ", ".join(f"{name} ({why})" for name, why in missing.items())
    reads = f"NVML cannot read {lacks}" if missing else "NVML reads everything"
    yield Finding(
        subject, f"{what}. {reads}", "Those will be null in results." * bool(missing and not brief)
    )
    if reasons := found.get("throttle_reasons"):
        advice = "Look at its cooling and power before you trust a number from it."
        yield Finding(subject, f"is throttled now: {', '.join(reasons)}", advice, not brief)
    if count := found.get("processes"):
        yield Finding(subject, f"processes on it: {count}", "Stop them, or choose another card.")


def each_framework() -> Iterator[Finding]:
    visible, measured, ceilings = len(_visible()), list[str](), []
    for name in frameworks.names():
        found = apart("framework", name, " ".join(measured)) if find_spec(name) else None
        if found is None or "absent" in found:
            yield Finding(
                name,
                "not installed",
                f'For its benchmarks: `pip install "pytest-dlbench[{name}]"`.',
            )
            continue
        if "broken" in found:
            yield Finding(
                name, found["broken"], "Reinstall it, or leave it out with --dl-framework.", True
            )
            continue
        versions = ", ".join(f"{library} {number}" for library, number in found["versions"].items())
        yield Finding(name, f"{versions}, on {', '.join(found['devices'])}")
        if name in _WITH_CUDA and (seen := len(found["devices"]) - 1) < visible:
            yield Finding(
                name, f"sees {seen} of the driver's {visible} GPUs", _WITH_CUDA[name], True
            )
        for device, own in found["devices"].items():
            if "bandwidth" in own:
                measured.append(device)
                rates = ", ".join(f"{p} {units.rate(own[p], 2)}FLOP/s" for p in FORMATS if p in own)
                memory = f"memory {units.size(own['bandwidth'])}/s"
                text = f"{own['name']}: in {name}, matmul {rates}; {memory}"
                ceilings.append(Finding(device, text))
    yield from ceilings
    if not measured:
        yield Finding("frameworks", "none works, so nothing can be timed", "Install one.", True)


def noise() -> Iterator[Finding]:
    taken = [apart("noise") for _ in range(_NOISE_PROCESSES)]
    if broken := next((one["broken"] for one in taken if "broken" in one), None):
        yield Finding("noise", f"cannot be measured: {broken}", "Reinstall NumPy.", True)
    else:
        yield from judged(taken)


def judged(taken: Sequence[dict[str, Any]]) -> Iterator[Finding]:
    """A limit has to be three standard deviations of the ratio of two runs of the same code."""
    in_turns = math.sqrt(statistics.fmean(math.log(one["ratio"]) ** 2 for one in taken))
    apart = math.sqrt(2) * statistics.stdev(math.log(one["seconds"]) for one in taken)
    side_by_side, stored = (math.ceil(100 * math.expm1(3 * spread)) for spread in (in_turns, apart))
    # A few seconds do not show what the machine does in an hour, or each process's own bias.
    side_by_side, stored = max(side_by_side, 3), max(stored, side_by_side, 16)
    advice = f"That supports a limit of about {side_by_side}% side by side, "
    advice += f"and {stored}% from stored numbers."
    advice += f" Gate with --dl-max-slowdown {side_by_side}%." * (side_by_side > 5)
    text = f"the same code differs by {in_turns:.1%} in turns, and by {apart:.1%} between processes"
    yield Finding("noise", text, advice)
    if (waited := statistics.fmean(one["waited"] or 0 for one in taken)) > 0.2:
        yield Finding(
            "noise", f"{waited:.0%} of samples waited for a core", "Stop what else is running."
        )
