"""What a check found."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Check:
    """What a passed check tried, and how much it could have seen.

    Attributes:
        worst_error: The largest relative L2 error of any output or gradient.
        power: The smallest relative error in a gradient's scale that would have been caught.
    """

    against: str
    seed: int
    examples: int
    discarded: int
    regimes: list[str]
    layouts: list[str]
    refused: list[str]
    gradients: list[str]
    order: int
    worst_error: float
    power: float | None
    seconds: float
    notes: list[str]

    @classmethod
    def of_values(cls, against: str, seed: int, examples: int, seconds: float) -> "Check":
        """Of something that has no gradient."""
        note = "no power: there is no gradient to check"
        return cls(against, seed, examples, 0, [], [], [], [], 1, 0.0, None, seconds, [note])


@dataclass(frozen=True)
class Failure:
    """Why a check failed. `error_map` is a coarse grid of the largest errors over the tensor."""

    message: str
    seed: int
    tensor: str | None = None
    sizes: dict[str, int] = field(default_factory=dict)
    regime: str | None = None
    layouts: dict[str, str] = field(default_factory=dict)
    shape: list[int] | None = None
    worst_index: list[int] | None = None
    l1: float | None = None
    l2: float | None = None
    max: float | None = None
    error_map: list[list[float | None]] | None = None
