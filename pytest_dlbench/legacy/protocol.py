"""dlbench's tool protocol: the flags that a tool takes, and the line that it prints."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from pytest_dlbench.legacy.rows import SweepJob
from pytest_dlbench.results.records import Progression, Training

EXAMPLE = "-t 41.2 -a 0.034 -I 0:-:2.33,1:-:2.19"
_NO_VALUE = ("-", "_")
_FLAG = re.compile(r"(?:^|\s)-([taI])(?=\s|$)")


class NoResultLine(ValueError):
    """A tool printed no line of results, or one that cannot be read."""


@dataclass(frozen=True)
class ResultLine:
    """What a tool's line says, with its flags `-t`, `-a` and `-I`."""

    seconds: float | None
    seconds_per_batch: float
    epochs: list[Progression]


def flags(job: SweepJob, log: str, cores: int) -> list[str]:
    """The arguments that a tool is started with. `cores` stands in for a thread count of 0."""
    pairs: list[tuple[str, object]] = [
        ("-log", log),
        ("-batchSize", job.batch),
        ("-network", job.network),
        ("-devId", ",".join(map(str, job.devices))),
        ("-numEpochs", job.epochs),
        ("-epochSize", job.epoch_size),
        ("-lr", job.learning_rate),
        ("-netType", job.kind),
    ]
    if job.on_cpu:
        pairs.append(("-cpuCount", job.threads or cores))
    else:
        pairs.append(("-gpuCount", job.device_count))
    if job.host_file:
        pairs.append(("-hostFile", job.host_file.resolve()))
    return [str(word) for pair in pairs for word in pair]


def line_of(training: Training) -> str:
    """The line that a tool would print for this training."""
    entries = []
    for index, epoch in enumerate(training.curves[0].epochs):
        accuracy = "-" if epoch.accuracy is None else f"{epoch.accuracy:.6g}"
        entries.append(f"{index}:{accuracy}:{epoch.loss:.6g}")
    epochs = ",".join(entries)
    return f"-t {training.seconds:.6g} -a {training.seconds_per_batch:.6g} -I {epochs}"


def find(output: Sequence[str]) -> ResultLine:
    """Reads the last line that starts with one of the three flags and has another."""
    for text in map(str.strip, reversed(output)):
        before, *rest = _FLAG.split(text)
        given = dict(zip(rest[::2], map(str.strip, rest[1::2]), strict=True))
        if not before and len(given) > 1:
            try:
                return _line(given)
            except ValueError as error:
                raise NoResultLine(f"in its line {text[:200]!r}, {error}") from None
    last = last_line(output)
    ending = f"Its last was {last[:200]!r}" if last else "It printed nothing"
    raise NoResultLine(f"it printed no line such as `{EXAMPLE}`. {ending}")


def last_line(output: Sequence[str]) -> str:
    """The last one that is not blank, or "" if all are."""
    return next((text.strip() for text in reversed(output) if text.strip()), "")


def _line(given: dict[str, str]) -> ResultLine:
    total = _number(given.get("t", "-"), "-t")
    each = _number(given.get("a", "-"), "-a")
    if each is None:
        raise ValueError("-a gives no time for a batch")
    if not (0 < each < math.inf and (total is None or each <= total < math.inf)):
        raise ValueError("the times must be positive, and -t no less than -a")
    listed = given.get("I", "").strip("'\" ")
    entries = [] if listed in _NO_VALUE else [e for e in listed.split(",") if e.strip()]
    return ResultLine(total, each, list(map(_epoch, entries)))


def _epoch(entry: str) -> Progression:
    parts = entry.strip().split(":")
    if len(parts) != 3 or not parts[0].isdecimal():
        raise ValueError(f"{entry[:40]!r} is not EPOCH:ACCURACY:LOSS")
    accuracy, loss = (_number(part, "-I") for part in parts[1:])
    if not all(math.isfinite(value) for value in (accuracy, loss) if value is not None):
        raise ValueError(f"epoch {parts[0]} is not finite, so its training diverged")
    return Progression(int(parts[0]), accuracy, loss)


def _number(text: str, flag: str) -> float | None:
    try:
        return None if text in _NO_VALUE else float(text)
    except ValueError:
        raise ValueError(f"{flag} has {text[:40]!r}, which is not a number") from None
