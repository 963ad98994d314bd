"""Reads a card between samples. A thread would compete with the launches that are being timed."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from pytest_dlbench.devices import nvml
from pytest_dlbench.devices.driver import Unavailable
from pytest_dlbench.results.records import Telemetry

_PERIOD = 0.1
# However slow NVML is, it gets no more of the time than this.
_MOST_OF_THE_TIME = 0.1
# NVBench's rule. A power cap that trims the boost is how a busy card normally runs.
_THROTTLED = 0.75

_SUMMARIES: dict[str, Callable[[list[Any]], Any]] = {
    **dict.fromkeys(("utilization", "memory_utilization", "power"), statistics.fmean),
    **dict.fromkeys(("memory_used", "temperature"), max),
    **dict.fromkeys(("clock", "memory_clock"), statistics.median),
    "throttle_reasons": lambda seen: sorted({reason for now in seen for reason in now}),
    # A container sees the host's process ids, so this one is told by the count alone.
    "processes": lambda seen: max(max(seen) - 1, 0),
}
_FIXED = ("uuid", "usual_clock", "power_limit")


class Monitor:
    """A reading that fails is not tried again, and is null with its reason."""

    def __init__(self, device: str, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock, self._due, self._throttle_due = clock, 0.0, 0.0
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
        """`progress`, which is called between samples and batches, with a reading now and then."""

        def both(text: str) -> None:
            if (start := self._clock()) >= self._due:
                for name in _SUMMARIES:
                    if (value := self.read(name)) is not None:
                        self._seen[name].append(value)
                self._due = start + max(_PERIOD, (self._clock() - start) / _MOST_OF_THE_TIME)
            progress(text)

        return both

    def is_throttled(self) -> bool | None:
        """None if the card does not tell."""
        if (start := self._clock()) >= self._throttle_due:
            reasons, usual = self.read("throttle_reasons"), self._fixed["usual_clock"]
            now = self.read("clock") if reasons else None
            self._throttled = bool(now and usual and now < _THROTTLED * usual)
            self._throttle_due = start + (self._clock() - start) / _MOST_OF_THE_TIME
        blind = self.missing.keys() & {"throttle_reasons", "clock", "usual_clock"}
        return None if blind else self._throttled

    def record(self) -> Telemetry:
        if not self._seen:
            self._due = 0.0
            self.with_readings(lambda text: None)("")
        # One that worked at first and then failed may have missed its peak.
        found = {
            n: None if n in self.missing else how(self._seen[n]) for n, how in _SUMMARIES.items()
        }
        found["other_processes"] = found.pop("processes")
        missing = {
            n.replace("processes", "other_processes"): why for n, why in self.missing.items()
        }
        missing.pop("energy", None)
        return Telemetry(**found, **self._fixed, missing=missing)
