"""What the doctor has to say of the system, the GPUs, the frameworks and the noise."""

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
from pytest_dlbench.cli.doctor.probes import (
    DeviceProbe,
    FrameworkProbe,
    NoiseProbe,
    ProbeFailed,
    probe_framework,
    probe_noise,
)
from pytest_dlbench.datasets.in_memory import digits_are_installed
from pytest_dlbench.devices import driver, nvml
from pytest_dlbench.devices.driver import Unavailable
from pytest_dlbench.report import units
from pytest_dlbench.settings import usable_cores
from pytest_dlbench.workers.ranks import network
from pytest_dlbench.workers.ranks.layout import mpiexec

_HOW_TO_GET_CUDA = {
    "torch": "Install a build of torch with CUDA, for a CUDA that this driver supports.",
    "tensorflow": 'Run `pip install "tensorflow[and-cuda]"`.',
    "jax": 'Run `pip install "jax[cuda12]"`, or the same for your CUDA.',
}
_NOISE_PROCESSES = 8
# The tightest limits that are advised, in percent. A few seconds of noise do not show what the
# machine does in an hour, or each process's own bias.
_LEAST_SIDE_BY_SIDE, _LEAST_STORED = 3, 16
_DEFAULT_LIMIT = 5
_TOLERATED_SHARE_WAITING = 0.2


@dataclass(frozen=True)
class Diagnosis:
    """One thing that the doctor says. `is_problem` is for what is broken, and not merely absent."""

    subject: str
    text: str
    advice: str = ""
    is_problem: bool = False


def everything() -> Iterator[Diagnosis]:
    yield from system()
    yield from gpus()
    yield from each_framework()
    yield from noise()


def _not_installed(subject: str, extra: str) -> Diagnosis:
    advice = f'For its benchmarks: `pip install "pytest-dlbench[{extra}]"`.'
    return Diagnosis(subject, "not installed", advice)


def system() -> Iterator[Diagnosis]:
    python = f"Python {platform.python_version()} on {platform.system()} {platform.release()}"
    yield Diagnosis("dlbench", f"{version('pytest-dlbench')}, {python}, {usable_cores()} cores")
    if not (find_spec("mpi4py") and mpiexec()):
        yield _not_installed("MPI", "mpi")
    if not digits_are_installed():
        text = "scikit-learn is not installed, so the benchmarks that train on digits are skipped"
        yield Diagnosis("digits", text, 'Run `pip install "pytest-dlbench[digits]"`.')
    if not network.is_available():
        text = "no private network, so MPI's and TensorFlow's are skipped"
        yield Diagnosis("ranks", text, "Allow user namespaces, or run them with --dl-open-ports.")


def _count_visible_gpus() -> int:
    with suppress(Unavailable):
        return len(driver.uuids())
    return 0


def gpus() -> Iterator[Diagnosis]:
    visible = _count_visible_gpus()
    try:
        cards = nvml.every_card()
        yield Diagnosis("driver", nvml.driver_version())
    except Unavailable as reason:
        yield _without_nvml(reason, visible)
        return
    if cards and not visible:
        yield _invisible_to_cuda(len(cards))
    in_use = {}
    for device in (f"cuda{ordinal}" for ordinal in range(visible)):
        try:
            in_use[device] = _read(nvml.card(device))
        except Unavailable as reason:
            text = f"NVML does not know it ({reason}). Timing works, with no readings"
            yield Diagnosis(device, text)
    for device, readings in in_use.items():
        yield from _card(device, readings, in_use=True)
    uuids_in_use = {readings.values.get("uuid") for readings in in_use.values()}
    for readings in map(_read, cards):
        if readings.values.get("uuid") not in uuids_in_use:
            yield from _card("not in use", readings, in_use=False)


def _without_nvml(reason: Unavailable, visible: int) -> Diagnosis:
    if not visible:
        return Diagnosis("GPUs", f"none: {driver.why_no_gpu()}")
    advice = "In a container, set NVIDIA_DRIVER_CAPABILITIES=compute,utility."
    return Diagnosis("NVML", f"{reason}. Timing works, with no readings", advice)


def _invisible_to_cuda(cards: int) -> Diagnosis:
    text = f"NVML has {cards} and CUDA none: {driver.why_no_gpu()}"
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        return Diagnosis("GPUs", text, "Unset CUDA_VISIBLE_DEVICES to use them.")
    advice = "Reinstall the driver, or start the container with --gpus all."
    return Diagnosis("GPUs", text, advice, is_problem=True)


@dataclass(frozen=True)
class _Readings:
    """All that NVML can read of a card, and why it cannot read the rest."""

    values: dict[str, Any]
    missing: dict[str, str]
    is_slice: bool


def _read(card: nvml.Card) -> _Readings:
    readings = _Readings({}, {}, card.is_slice)
    for name, read in card.readers.items():
        try:
            readings.values[name] = read()
        except Unavailable as reason:
            readings.missing[name] = reason.cause
    return readings


def _card(subject: str, readings: _Readings, in_use: bool) -> Iterator[Diagnosis]:
    values = readings.values
    name = values.get("name", "a card")
    if readings.is_slice:
        name += ", a MIG slice"
    name += f" ({values.get('uuid', 'no UUID')})"
    if readings.missing:
        missing = ", ".join(f"{reading} ({why})" for reading, why in readings.missing.items())
        advice = "Those will be null in results." if in_use else ""
        yield Diagnosis(subject, f"{name}. NVML cannot read {missing}", advice)
    else:
        yield Diagnosis(subject, f"{name}. NVML reads everything")
    if reasons := values.get("throttle_reasons"):
        text = f"is throttled now: {', '.join(reasons)}"
        advice = "Look at its cooling and power before you trust a number from it."
        yield Diagnosis(subject, text, advice, is_problem=in_use)
    if count := values.get("processes"):
        yield Diagnosis(subject, f"processes on it: {count}", "Stop them, or choose another card.")


def each_framework() -> Iterator[Diagnosis]:
    """Each device's ceilings come last, as measured in the first framework that has it."""
    ceilings: dict[str, Diagnosis] = {}
    for name in frameworks.names():
        try:
            found = probe_framework(name, list(ceilings)) if find_spec(name) else None
        except ProbeFailed as failure:
            advice = "Reinstall it, or leave it out with --dl-framework."
            yield Diagnosis(name, str(failure), advice, is_problem=True)
            continue
        if found is None or not found.installed:
            yield _not_installed(name, extra=name)
            continue
        yield from _working_framework(name, found)
        for device, probe in found.devices.items():
            if probe.bandwidth is not None:
                ceilings[device] = Diagnosis(device, _ceilings(name, probe, probe.bandwidth))
    yield from ceilings.values()
    if not ceilings:
        text = "none works, so nothing can be timed"
        yield Diagnosis("frameworks", text, "Install one.", is_problem=True)


def _working_framework(name: str, found: FrameworkProbe) -> Iterator[Diagnosis]:
    versions = ", ".join(f"{library} {number}" for library, number in found.versions.items())
    yield Diagnosis(name, f"{versions}, on {', '.join(found.devices)}")
    seen = sum(device != "cpu" for device in found.devices)
    visible = _count_visible_gpus()
    if name in _HOW_TO_GET_CUDA and seen < visible:
        text = f"sees {seen} of the driver's {visible} GPUs"
        yield Diagnosis(name, text, _HOW_TO_GET_CUDA[name], is_problem=True)


def _ceilings(framework: str, device: DeviceProbe, bandwidth: float) -> str:
    rates = ", ".join(
        f"{precision} {units.rate(rate, 2)}FLOP/s"
        for precision, rate in device.matmul_rates.items()
    )
    return f"{device.name}: in {framework}, matmul {rates}; memory {units.bandwidth(bandwidth)}"


def noise() -> Iterator[Diagnosis]:
    try:
        probes = [probe_noise() for _ in range(_NOISE_PROCESSES)]
    except ProbeFailed as failure:
        text = f"cannot be measured: {failure}"
        yield Diagnosis("noise", text, "Reinstall NumPy.", is_problem=True)
    else:
        yield from of_noise(probes)


def of_noise(probes: Sequence[NoiseProbe]) -> Iterator[Diagnosis]:
    # Each is the standard deviation of the log ratio of two runs of the same code.
    in_turns = math.sqrt(statistics.fmean(math.log(probe.ratio) ** 2 for probe in probes))
    apart = math.sqrt(2) * statistics.stdev(math.log(probe.seconds) for probe in probes)
    side_by_side = max(_supported_limit(in_turns), _LEAST_SIDE_BY_SIDE)
    stored = max(_supported_limit(apart), side_by_side, _LEAST_STORED)
    text = f"the same code differs by {in_turns:.1%} in turns, and by {apart:.1%} between processes"
    advice = (
        f"That supports a limit of about {side_by_side}% side by side, "
        f"and {stored}% from stored numbers."
    )
    if side_by_side > _DEFAULT_LIMIT:
        advice += f" Gate with --dl-max-slowdown {side_by_side}%."
    yield Diagnosis("noise", text, advice)
    waited = statistics.fmean(probe.waited for probe in probes)
    if waited > _TOLERATED_SHARE_WAITING:
        text = f"{waited:.0%} of samples waited for a core"
        yield Diagnosis("noise", text, "Stop what else is running.")


def _supported_limit(deviation: float) -> int:
    """In percent. A limit has to be three standard deviations."""
    return math.ceil(100 * math.expm1(3 * deviation))
