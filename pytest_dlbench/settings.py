"""The words of the matrix, and what a user can set."""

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
