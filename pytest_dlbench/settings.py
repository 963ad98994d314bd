"""The words of the matrix, and the settings that the plugin hands to the packages below it.

Every pytest run imports this module, so it imports nothing but the standard library.
"""

import math
import os
from dataclasses import astuple, dataclass, replace

STORAGE = ".benchmarks/dlbench"
# The precisions that are number formats. Autocast mixes two of them.
FORMATS = ("fp32", "tf32", "fp16", "bf16")
PRECISIONS = (*FORMATS, "autocast")
# The phases that a test has by default.
PASSES = ("forward", "backward")
# What phases="all" stands for.
GENERAL_PHASES = (*PASSES, "train")
# Those of a causal language model. A test has them only if it names them.
DECODING_PHASES = ("prefill", "decode")
PHASES = (*GENERAL_PHASES, *DECODING_PHASES)
# Those that need no gradient.
INFERENCE_PHASES = ("forward", *DECODING_PHASES)
# What a report can plot against a parameter.
PLOTS = ("time", "throughput", "speedup", "memory")
# The most relative error that a check allows. More would let a wrong answer pass.
LARGEST_TOLERANCE = 0.2
CACHES = ("cold", "warm", "graph")
MODES = ("eager", "compile", "function", "xla", "jit", "graph")
# The share of the time budget that a worker spends warming up before it takes turns. It can be
# short, because both sides go on warming up alike during their turns.
_WARMUP_IN_TURNS = 0.4
# So that a turn's median can leave out one that was interrupted.
_SAMPLES_PER_TURN = 3


def storage_dtype(precision: str) -> str:
    """How tensors are stored. TF32 and autocast are ways of multiplying fp32 tensors."""
    return "fp32" if precision in ("tf32", "autocast") else precision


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
        return storage_dtype(self.precision)

    @property
    def element_bytes(self) -> int:
        return 4 if self.dtype == "fp32" else 2

    @property
    def words(self) -> str:
        """The cell as it stands in a test's id, such as "torch-cpu-fp32-forward"."""
        return "-".join(filter(None, astuple(self)))


@dataclass(frozen=True)
class TimingSettings:
    """How to measure, and when to stop.

    Attributes:
        max_time: The budget for sampling, in seconds. Warm-up may take as long again.
        target: The half-width of the median's 95% interval to stop at, as a fraction of it.
        min_samples: This many are taken even if that overruns the budget.
        pin_allocator: Keep glibc from returning memory to the system between calls.
        turn: How long to sample for at a time, when taking turns with other processes. It is short
            so that the machine is much the same for all of them.
        shortest_sample: Long enough that what happens between samples does not show in a call of
            a few microseconds.
        cache: The state of a GPU's L2 cache at each call, one of `CACHES`. None leaves it to the
            kind of benchmark.
        sustain: The seconds for which to keep calling afterwards, with no pause.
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

    def in_turns(self, turn: float) -> "TimingSettings":
        """For a worker that takes turns of so many seconds."""
        return replace(
            self,
            max_time=_WARMUP_IN_TURNS * self.max_time,
            turn=turn,
            shortest_sample=min(self.shortest_sample, turn / _SAMPLES_PER_TURN),
        )


@dataclass(frozen=True)
class Limits:
    """How much more time and memory a gate allows, as fractions.

    With no `time`, the method of comparison has its own default. With no `memory`, any is allowed.
    """

    time: float | None = None
    memory: float | None = None


def usable_cores() -> int:
    """The logical cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def physical_cores() -> int:
    """The usable cores, with hyperthreads counted once."""
    import psutil

    return min(usable_cores(), psutil.cpu_count(logical=False) or usable_cores())


def fraction(value: object) -> float:
    """Parse "5%" or 0.05. A bare 5 is refused, since taking it for 500% would pass anything."""
    text = str(value).strip()
    is_percentage = text.endswith("%")
    try:
        number = float(text[:-1]) / 100 if is_percentage else float(text)
    except ValueError:
        number = math.nan
    if not 0 < number < math.inf or (number > 1 and not is_percentage):
        raise ValueError(
            f"expected a percentage such as 5%, or a fraction such as 0.05, not {value!r}"
        )
    return number
