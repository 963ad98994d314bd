"""Reads a card between samples. A thread would compete with the launches that are being timed."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from pytest_dlbench.devices import nvml
from pytest_dlbench.devices.driver import Unavailable
from pytest_dlbench.results.records import Telemetry

# The least seconds between two readings.
_PERIOD = 0.1
# However slow NVML is, it gets no more of the time than this. Energy needs the card 90% busy.
_MOST_OF_THE_TIME = 0.03
# NVBench's rule. A power cap that trims the boost is how a busy card normally runs.
_THROTTLED = 0.75
# NVML averages power over so many seconds, so a reading that comes sooner is partly the check's.
_POWER_WINDOW = 1.0

# How the readings of each kind become one value.
_SUMMARIES: dict[str, Callable[[list[Any]], Any]] = {
    **dict.fromkeys(("utilization", "memory_utilization", "power"), statistics.fmean),
    **dict.fromkeys(("memory_used", "temperature", "other_processes"), max),
    **dict.fromkeys(("clock", "memory_clock"), statistics.median),
    "throttle_reasons": lambda seen: sorted({reason for now in seen for reason in now}),
}
# These are read once.
_FIXED = ("uuid", "usual_clock", "power_limit")


class Monitor:
    """Gathers one card's readings during a benchmark.

    A reading that fails is not tried again. It is None, and `missing` has the reason.
    """

    def __init__(self, device: str, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._started = clock()
        self._readings_due = 0.0
        self._throttle_due = 0.0
        self._seen: dict[str, list[Any]] = defaultdict(list)
        self._throttled = False
        self.missing: dict[str, str] = {}
        try:
            self._readers = nvml.card(device).readers
        except Unavailable as reason:
            self._readers = {}
            self.missing = dict.fromkeys((*_SUMMARIES, *_FIXED, "energy"), str(reason))
        self._fixed = {name: self.read(name) for name in _FIXED}

    def read(self, name: str) -> Any:
        if name not in self.missing:
            try:
                return self._readers[name]()
            except Unavailable as reason:
                self.missing[name] = str(reason)
        return None

    def with_readings(self, progress: Callable[[str], None]) -> Callable[[str], None]:
        """Wraps `progress`, which is called between samples, to read the card now and then."""

        def read_and_report(text: str) -> None:
            if (start := self._clock()) >= self._readings_due:
                self._take_readings(with_power=start - self._started >= _POWER_WINDOW)
                self._readings_due = start + max(_PERIOD, self._time_to_wait(start))
            progress(text)

        return read_and_report

    def _take_readings(self, with_power: bool = True) -> None:
        for name in _SUMMARIES:
            if name == "power" and not with_power:
                continue
            if (value := self.read(name)) is not None:
                self._seen[name].append(value)

    def _time_to_wait(self, start: float) -> float:
        """How long after `start` NVML may be asked again, if it has been in use since then."""
        return (self._clock() - start) / _MOST_OF_THE_TIME

    def is_throttled(self) -> bool | None:
        """None if the card does not tell."""
        if (start := self._clock()) >= self._throttle_due:
            usual = self._fixed["usual_clock"]
            now = self.read("clock") if self.read("throttle_reasons") else None
            self._throttled = bool(now and usual and now < _THROTTLED * usual)
            self._throttle_due = start + self._time_to_wait(start)
        if self.missing.keys() & {"throttle_reasons", "clock", "usual_clock"}:
            return None
        return self._throttled

    def record(self) -> Telemetry:
        if not self._seen:
            self._take_readings()
        if not self._seen["power"]:
            too_short = f"NVML averages it over {_POWER_WINDOW:g} s, and the timing was shorter"
            self.missing.setdefault("power", too_short)
        values = dict(self._fixed)
        for name, summarise in _SUMMARIES.items():
            # One that worked at first and then failed may have missed its peak.
            values[name] = None if name in self.missing else summarise(self._seen[name])
        missing = {name: why for name, why in self.missing.items() if name != "energy"}
        return Telemetry(**values, missing=missing)
