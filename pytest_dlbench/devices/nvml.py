"""One card through NVML. Any call may be unsupported or refused, as on MIG or in a container."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

from pytest_dlbench.devices import driver, own_processes
from pytest_dlbench.devices.driver import Unavailable

# The bits of nvmlClocksEventReasons that mean a card is being held back, and not merely idle.
_REASONS = {
    0x4: "power cap",
    0x8: "hardware slowdown",
    0x20: "thermal",
    0x40: "hardware thermal",
    0x80: "power brake",
}
_SM, _MEMORY, _GPU_SENSOR = 1, 2, 0


def _call(name: str, *arguments: Any) -> Any:
    import pynvml

    if not hasattr(pynvml, name):
        raise Unavailable("this release of nvidia-ml-py does not have it", function=name)
    try:
        return getattr(pynvml, name)(*arguments)
    except pynvml.NVMLError as error:
        raise Unavailable(str(error), function=name) from None


@cache
def _failure_to_start() -> Unavailable | None:
    try:
        _call("nvmlInit")
    except Unavailable as reason:
        return reason
    return None


def _ask(name: str, *arguments: Any) -> Any:
    """Calls one of NVML's functions, after starting NVML if need be."""
    if reason := _failure_to_start():
        raise Unavailable(reason.cause, reason.function)
    return _call(name, *arguments)


def driver_version() -> str:
    return str(_ask("nvmlSystemGetDriverVersion"))


class Card:
    """A card, or a MIG slice of one. Sizes are bytes, clocks hertz, power watts, energy joules."""

    def __init__(self, handle: Any) -> None:
        self._own = self._whole = handle
        # A slice has its own memory and processes. Clocks, heat and power are the whole card's.
        with suppress(Unavailable):
            self._whole = _ask("nvmlDeviceGetDeviceHandleFromMigDeviceHandle", handle)
        self.is_slice = self._whole is not self._own

    def _of_whole(self, name: str, *arguments: Any) -> Any:
        return _ask(f"nvmlDeviceGet{name}", self._whole, *arguments)

    def _of_own(self, name: str) -> Any:
        return _ask(f"nvmlDeviceGet{name}", self._own)

    def _reasons(self) -> list[str]:
        try:
            bits = self._of_whole("CurrentClocksEventReasons")
        except Unavailable:  # Drivers before 535 have only the older name.
            bits = self._of_whole("CurrentClocksThrottleReasons")
        return [reason for bit, reason in _REASONS.items() if bits & bit]

    def _temperature(self) -> Any:
        try:
            return self._of_whole("TemperatureV", _GPU_SENSOR)
        except Unavailable:  # Older drivers have only the name that CUDA 14 drops.
            return self._of_whole("Temperature", _GPU_SENSOR)

    def _other_processes(self) -> int:
        return own_processes.count_others(
            [one.pid for one in self._of_own("ComputeRunningProcesses")]
        )

    def _energy(self) -> float:
        if self.is_slice:
            raise Unavailable("the energy counter is that of the whole card, and this is a slice")
        return float(self._of_whole("TotalEnergyConsumption")) / 1000

    def _usual_clock(self) -> float:
        try:
            return 1e6 * float(self._of_whole("DefaultApplicationsClock", _SM))
        except Unavailable:
            return 1e6 * float(self._of_whole("MaxClockInfo", _SM))

    @property
    def readers(self) -> dict[str, Callable[[], Any]]:
        """A function for each reading, which raises `Unavailable` if it cannot be read."""
        return {
            "name": lambda: self._of_own("Name"),
            "uuid": lambda: self._of_own("UUID"),
            "utilization": lambda: self._of_own("UtilizationRates").gpu / 100,
            "memory_utilization": lambda: self._of_own("UtilizationRates").memory / 100,
            "memory_used": lambda: self._of_own("MemoryInfo").used,
            "clock": lambda: 1e6 * self._of_whole("ClockInfo", _SM),
            "memory_clock": lambda: 1e6 * self._of_whole("ClockInfo", _MEMORY),
            "usual_clock": self._usual_clock,
            "temperature": self._temperature,
            "power": lambda: self._of_whole("PowerUsage") / 1000,
            "power_limit": lambda: self._of_whole("EnforcedPowerLimit") / 1000,
            "throttle_reasons": self._reasons,
            "processes": lambda: len(self._of_own("ComputeRunningProcesses")),
            "other_processes": self._other_processes,
            "energy": self._energy,
        }


def card(device: str) -> Card:
    """The card that a framework calls "cuda0", "cuda1" and so on."""
    known = driver.uuids()
    ordinal = int(device.removeprefix("cuda"))
    if ordinal >= len(known):
        raise Unavailable(f"the driver has no {device}")
    try:
        return Card(_ask("nvmlDeviceGetHandleByUUID", f"GPU-{known[ordinal]}"))
    except Unavailable:
        return Card(_ask("nvmlDeviceGetHandleByUUID", f"MIG-{known[ordinal]}"))


def every_card() -> list[Card]:
    """All the cards that NVML knows, whether CUDA may use them or not."""
    return [Card(_ask("nvmlDeviceGetHandleByIndex", n)) for n in range(_ask("nvmlDeviceGetCount"))]
