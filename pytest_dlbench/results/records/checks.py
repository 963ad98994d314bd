"""What a check found."""

from dataclasses import dataclass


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
