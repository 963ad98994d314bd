"""The events in a trace. Field numbers are those of xplane.proto."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

from pytest_dlbench.frameworks.xla.protobuf import Message

Stats = Mapping[str, int | bytes]


@dataclass
class Event:
    """Something that one thread or stream did. Its times are as `time.time_ns` gives them."""

    name: str
    start: int
    end: int
    thread: int
    _message: Message
    _stat_names: Mapping[int, str]

    @cached_property
    def _stats(self) -> Stats:
        return _stats(self._message.messages(4), self._stat_names)

    def text(self, stat: str) -> str:
        """Empty if it has no such stat."""
        value = self._stats.get(stat, b"")
        return value.decode(errors="replace") if isinstance(value, bytes) else str(value)

    def holds(self, other: "Event") -> bool:
        return self.thread == other.thread and self.start <= other.start <= self.end


class Trace:
    """The last trace that was saved in a folder. Its events are in the order that they began."""

    def __init__(self, folder: Path) -> None:
        file = max(folder.rglob("*.xplane.pb"), key=lambda path: path.stat().st_mtime_ns)
        planes = Message(file.read_bytes()).messages(1)
        self._planes = {plane.text(2): plane for plane in planes}
        environment = self._planes["Task Environment"]
        stats = _stats(environment.messages(6), _names(environment, 5))
        self._origin = int(stats["profile_start_time"])
        self.host = self._events("/host:CPU")
        self.gpus = self._events("/device:GPU")

    def program(self, name: str) -> Message | None:
        """The `HloProto` of a compiled program, whose name ends with its id in brackets."""
        described = self._programs.get(name)
        stats = described.messages(5) if described else []
        return next((stat.message(6) for stat in stats if stat.has(6)), None)

    @cached_property
    def _programs(self) -> dict[str, Message]:
        plane = self._planes.get("/host:metadata")
        return {one.text(2): one for one in plane.map(4).values()} if plane else {}

    def _events(self, prefix: str) -> list[Event]:
        events = []
        for plane in (plane for name, plane in self._planes.items() if name.startswith(prefix)):
            names, stat_names = _names(plane, 4), _names(plane, 5)
            for thread, line in enumerate(plane.messages(3)):
                origin = self._origin + line.number(3)
                for event in line.messages(4):
                    start = origin + event.number(2) // 1000
                    end = start + event.number(3) // 1000
                    name = names[event.number(1)]
                    events.append(Event(name, start, end, thread, event, stat_names))
        return sorted(events, key=lambda event: (event.start, -event.end))


@contextmanager
def folder_for(trace: Path | None) -> Iterator[Path]:
    """These profilers always write a folder. One that is not to be kept is temporary."""
    if trace:
        yield trace
    else:
        with TemporaryDirectory(prefix="dlbench-trace-") as folder:
            yield Path(folder)


def _names(plane: Message, field: int) -> dict[int, str]:
    return {key: described.text(2) for key, described in plane.map(field).items()}


def _stats(stats: list[Message], names: Mapping[int, str]) -> Stats:
    found: dict[str, int | bytes] = {}
    for stat in stats:
        name = names[stat.number(1)]
        if stat.has(7):  # A text that is often used is stored as the name of a stat.
            found[name] = names[stat.number(7)].encode()
        elif stat.has(5):
            found[name] = stat.data(5)
        else:
            found[name] = stat.number(3) or stat.number(4)
    return found
