"""What a sweep file asks for, whichever format it has, and the values that both formats share."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from pytest_dlbench import zoo
from pytest_dlbench.errors import DlbenchError, unknown

T = TypeVar("T")

CPU = -1
KINDS = ("fc", "cnn", "rnn")
OURS = {"pytorch": "torch", "tensorflow": "tensorflow", "jax": "jax"}
_ALIASES = {"alexnet": "alexnet_cifar", "resnet": "resnet56"}
_NAME = re.compile(r"\w[\w.+-]*", re.ASCII)
_LARGEST = 10**9
_MOST_PROBLEMS = 20


@dataclass(frozen=True)
class SweepJob:
    """One training run, as the tool protocol's flags describe it.

    Attributes:
        threads: 0 for all the cores.
        batch: For each device.
        epoch_size: -1 for the whole data set.
        devices_on_all_hosts: Where the file gives that count. `devices` are one host's.
    """

    kind: str
    network: str
    devices: tuple[int, ...]
    threads: int
    batch: int
    epochs: int
    epoch_size: int
    learning_rate: float
    host_file: Path | None = None
    devices_on_all_hosts: int | None = None

    @property
    def device_count(self) -> int:
        return self.devices_on_all_hosts or len(self.devices)

    @property
    def on_cpu(self) -> bool:
        return self.devices[0] == CPU

    @property
    def model(self) -> str:
        """Its name in the zoo."""
        name = _ALIASES.get(self.network.lower(), self.network.lower())
        if name not in zoo.MODELS:
            raise unknown("network", self.network, [*_ALIASES, *zoo.MODELS])
        return name


@dataclass(frozen=True)
class Row:
    """Attributes:
    framework: The adapter that runs it, or None for an external tool.
    synthetic: None where the file does not say.
    """

    line: int
    tool: str
    framework: str | None
    job: SweepJob
    synthetic: bool | None


@dataclass(frozen=True)
class Sweep:
    """`labels` are what a file says of its machine. They are recorded, and not believed."""

    rows: list[Row]
    disabled: int = 0
    labels: dict[str, str] = field(default_factory=dict)


class Problems:
    """Gathers all that is wrong with a file, so that it is mended in one go."""

    def __init__(self, path: Path) -> None:
        self._path, self._found = path, list[str]()

    def add(self, line: int | None, column: str | None, text: str) -> None:
        place = [f"line {line}"] * bool(line) + [f"column {column}"] * bool(column)
        self._found.append(f"{', '.join(place)}{': ' * bool(place)}{text.rstrip('.')}.")

    def take(self, line: int, column: str, parse: Callable[[str], T], text: str) -> T | None:
        try:
            return parse(text.strip())
        except (ValueError, DlbenchError) as error:
            self.add(line, column, str(error))
            return None

    def raise_any(self) -> None:
        if found := list(dict.fromkeys(self._found)):
            more = len(found) - _MOST_PROBLEMS
            lines = found[:_MOST_PROBLEMS] + [f"And {more} more."] * (more > 0)
            raise DlbenchError("\n  ".join([f"{self._path} was not run:", *lines]))


def _shown(text: str) -> str:
    return repr(text[:40]) if text else "an empty cell"


def whole(least: int, also: int | None = None) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if re.fullmatch(r"[1-9]\d{0,2}([.,]\d{3})+", text):
            raise ValueError(f"{text!r} could be thousands or decimals. Write it with no separator")
        plain = re.fullmatch(r"([-+]?\d{1,12})([.,]0*)?", text, re.ASCII)
        if not plain or not (least <= int(plain[1]) <= _LARGEST or int(plain[1]) == also):
            other = f", or {also}" if also is not None else ""
            raise ValueError(f"expected a whole number from {least} up{other}, not {_shown(text)}")
        return int(plain[1])

    return parse


def rate(text: str) -> float:
    try:
        number = float(text.replace(",", "."))
    except ValueError:
        number = math.nan
    if not 0 < number < math.inf:
        raise ValueError(f"expected a positive number such as 0.01, not {_shown(text)}")
    return number


def switch(text: str) -> bool:
    word = re.sub(r"[.,]0*$", "", text.lower())
    if word not in ("0", "1", "false", "true", "no", "yes"):
        raise ValueError(f"expected 0 or 1, not {_shown(text)}")
    return word in ("1", "true", "yes")


def name(text: str) -> str:
    """It becomes part of a path and of a command."""
    if not _NAME.fullmatch(text):
        raise ValueError(f"expected a name of letters, digits, _ . + and -, not {_shown(text)}")
    return text.lower()


def kind(text: str) -> str:
    word = "fc" if text.lower() == "fcn" else text.lower()
    if word not in KINDS:
        raise ValueError(f"expected {', '.join(KINDS[:-1])} or {KINDS[-1]}, not {_shown(text)}")
    return word


def devices(text: str) -> tuple[int, ...]:
    # A spreadsheet may write 0 as 0,00, and no card is listed twice.
    parts = [text] if re.fullmatch(r"-?\d+,00+|0,0", text) else re.split(r"\s*[;,]\s*", text)
    found = tuple(CPU if part.lower() == "cpu" else whole(CPU)(part) for part in parts)
    if CPU in found and set(found) != {CPU}:
        raise ValueError(f"{text!r} mixes the CPU, which is -1, with GPUs")
    if CPU not in found and len(set(found)) < len(found):
        raise ValueError(f"{text!r} names a GPU twice")
    return found


def require_count(listed: Sequence[int], count: int) -> None:
    if len(listed) != count:
        raise ValueError(f"it is {count}, and the device ids name {len(listed)}")


def parsed(
    problems: Problems,
    line: int,
    cells: Mapping[str, tuple[str, str]],
    parsers: Mapping[str, Callable[[str], object]],
) -> dict[str, object] | None:
    """`cells` has each field's column and text. None if any is wrong."""
    found = {
        key: problems.take(line, cells[key][0], parse, cells[key][1])
        for key, parse in parsers.items()
    }
    return None if None in found.values() else found
