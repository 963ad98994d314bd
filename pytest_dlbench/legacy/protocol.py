"""dlbench's tool protocol: the flags that a tool takes, and the line that it prints."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from pytest_dlbench.legacy.rows import SweepJob
from pytest_dlbench.results.records import Progression, Training

EXAMPLE = "-t 41.2 -a 0.034 -I 0:-:2.33,1:-:2.19"
_FLAG = re.compile(r"(?:^|\s)-([taI])(?=\s|$)")


@dataclass(frozen=True)
class Line:
    seconds: float | None
    seconds_per_batch: float
    epochs: list[Progression]


def flags(job: SweepJob, log: str, cores: int) -> list[str]:
    """`cores` is what a thread count of 0 stands for."""
    count = ("-cpuCount", job.threads or cores) if job.on_cpu else ("-gpuCount", job.device_count)
    pairs = [
        ("-log", log),
        ("-batchSize", job.batch),
        ("-network", job.network),
        ("-devId", ",".join(map(str, job.devices))),
        ("-numEpochs", job.epochs),
        ("-epochSize", job.epoch_size),
        ("-lr", job.learning_rate),
        ("-netType", job.kind),
        count,
        *([("-hostFile", job.host_file.resolve())] if job.host_file else []),
    ]
    return [str(word) for pair in pairs for word in pair]


def line_of(training: Training) -> str:
    epochs = ",".join(
        f"{index}:{'-' if epoch.accuracy is None else f'{epoch.accuracy:.6g}'}:{epoch.loss:.6g}"
        for index, epoch in enumerate(training.curves[0].epochs)
    )
    return f"-t {training.seconds:.6g} -a {training.seconds_per_batch:.6g} -I {epochs}"


def find(output: Sequence[str]) -> Line:
    """From the last line that starts with one of its flags. Raises `ValueError`."""
    for text in map(str.strip, reversed(output)):
        before, *rest = _FLAG.split(text)
        given = dict(zip(rest[::2], map(str.strip, rest[1::2]), strict=True))
        if not before and len(given) > 1:
            try:
                return _line(given)
            except ValueError as error:
                raise ValueError(f"in its line {text[:200]!r}, {error}") from None
    last = next((text.strip() for text in reversed(output) if text.strip()), None)
    ending = f"Its last was {last[:200]!r}" if last else "It printed nothing"
    raise ValueError(f"it printed no line such as `{EXAMPLE}`. {ending}")


def _line(given: dict[str, str]) -> Line:
    total, each = (_number(given.get(flag, "-"), f"-{flag}") for flag in "ta")
    if each is None:
        raise ValueError("-a gives no time for a batch")
    if not (0 < each < math.inf and (total is None or each <= total < math.inf)):
        raise ValueError("the times must be positive, and -t no less than -a")
    listed = given.get("I", "").strip("'\" ")
    entries = [] if listed in ("-", "_") else [e for e in listed.split(",") if e.strip()]
    return Line(total, each, list(map(_epoch, entries)))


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
        return None if text in ("-", "_") else float(text)
    except ValueError:
        raise ValueError(f"{flag} has {text[:40]!r}, which is not a number") from None
