"""The words of the matrix, and what a user can set."""

import math
from dataclasses import dataclass

PRECISIONS = ("fp32", "tf32", "fp16", "bf16")
PHASES = ("forward", "backward")


@dataclass(frozen=True)
class Cell:
    """One combination of the matrix."""

    framework: str
    device: str
    precision: str
    phase: str

    @property
    def dtype(self) -> str:
        """How tensors are stored. TF32 is a way of multiplying fp32 tensors."""
        return "fp32" if self.precision == "tf32" else self.precision


@dataclass(frozen=True)
class TimingSettings:
    """When to stop measuring.

    Attributes:
        max_time: The budget for sampling, in seconds. Warm-up may take as long again.
        target: The half-width of the median's 95% interval to stop at, as a fraction of it.
        min_samples: Taken even if that overruns the budget.
    """

    max_time: float = 1.0
    target: float = 0.01
    min_samples: int = 5
    pin_allocator: bool = True
    threads: int | None = None


@dataclass(frozen=True)
class Limits:
    """What a regression gate allows, as fractions. A time of None leaves it to the method."""

    time: float | None = None
    memory: float | None = None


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
