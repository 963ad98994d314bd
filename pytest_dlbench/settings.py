"""The words of the matrix, and what a user can set."""

import math
import os
from dataclasses import astuple, dataclass

STORAGE = ".benchmarks/dlbench"
FORMATS = ("fp32", "tf32", "fp16", "bf16")
PRECISIONS = (*FORMATS, "autocast")
PASSES = ("forward", "backward")
PHASES = (*PASSES, "train")
CACHES = ("cold", "warm", "graph")
MODES = ("eager", "compile", "function", "xla", "jit", "graph")
# When taking turns the budget only sets the warm-up, and both sides go on warming alike.
WARMUP_IN_TURNS = 0.4


@dataclass(frozen=True)
class Cell:
    """One combination of the matrix. With no `mode`, code runs as it was given."""

    framework: str
    device: str
    precision: str
    phase: str
    mode: str | None = None

    @property
    def dtype(self) -> str:
        """How tensors are stored. TF32 and autocast are ways of multiplying fp32 tensors."""
        return "fp32" if self.precision in ("tf32", "autocast") else self.precision

    @property
    def words(self) -> str:
        """As they stand in a test's id."""
        return "-".join(filter(None, astuple(self)))


@dataclass(frozen=True)
class TimingSettings:
    """When to stop measuring.

    Attributes:
        max_time: The budget for sampling, in seconds. Warm-up may take as long again.
        target: The half-width of the median's 95% interval to stop at, as a fraction of it.
        min_samples: Taken even if that overruns the budget.
        turn: How long to sample for at a time, when taking turns with other processes. It is short
            so that the machine is much the same for all of them.
        shortest_sample: Long enough that what happens between samples does not show in a call of
            a few microseconds.
        cache: How a GPU is to be found at each call, if not as is usual for such a benchmark.
        sustain: For how many seconds to go on afterwards, with no pause.
    """

    max_time: float = 1.0
    target: float = 0.01
    min_samples: int = 5
    pin_allocator: bool = True
    threads: int | None = None
    turn: float = 0.008
    shortest_sample: float = 0.002
    cache: str | None = None
    energy: bool = False
    sustain: float | None = None


@dataclass(frozen=True)
class Limits:
    """What a regression gate allows, as fractions. A time of None leaves it to the method."""

    time: float | None = None
    memory: float | None = None


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def physical_cores() -> int:
    """The usable cores, with hyperthreads counted once."""
    import psutil  # Here, since every pytest run imports the settings.

    return min(usable_cores(), psutil.cpu_count(logical=False) or usable_cores())


def fraction(value: object) -> float:
    """From "5%" or 0.05. A bare 5 is refused, since taking it for 500% would pass anything."""
    try:
        text = str(value).strip()
        number = float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        text, number = "", math.nan
    if not 0 < number < math.inf or (number > 1 and not text.endswith("%")):
        raise ValueError(
            f"expected a percentage such as 5%, or a fraction such as 0.05, not {value!r}"
        )
    return number
