"""What a check found."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Check:
    """What a check that passed had tried, and how small a fault it could have seen.

    Attributes:
        against: What the code was compared with, in words.
        seed: The seed of the examples. `--dl-seed` repeats them.
        examples: How many examples were judged.
        discarded: How many were drawn and could not be judged.
        regimes: The kinds of values that were tried.
        layouts: The memory layouts that were tried, besides the given ones.
        refused: What the code declined to do by raising, which is no failure.
        gradients: The tensors whose gradients were checked.
        order: The highest order of derivative that was checked.
        worst_error: The largest relative L2 error of any output or gradient.
        power: The smallest relative error in a gradient's scale that would have been caught.
            None if there is no gradient.
        seconds: How long the check took.
        notes: What limited the check, in words.
        compared: At large sizes, which elements were compared with what, in words. It is empty
            for a small kernel, of which every element is compared.
        left_out: What memory or time did not allow at large sizes, or what limits the check of an
            ONNX file, in words.
        choices: The values that each `Choice` had, for each combination that was checked.
        rounding: Where the framework's own rounding is beyond the tolerance, and by how much.
        timed_errors: By phase, the largest relative L2 error at the timed shape alone. It is None
            for a model, whose errors are those of its layers, and leaves out a phase in which the
            code could only be compared with itself.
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
    compared: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    choices: list[str] = field(default_factory=list)
    rounding: list[str] = field(default_factory=list)
    timed_errors: dict[str, float] | None = None

    @classmethod
    def of_recognised_answers(cls, seed: int, seconds: float) -> "Check":
        """The record of a later process whose answers were those of an earlier one."""
        return cls.of_values("the checked answers of an earlier process", seed, 0, seconds)

    @classmethod
    def of_values(cls, against: str, seed: int, examples: int, seconds: float) -> "Check":
        """The record for code that has no gradient."""
        return cls(
            against=against,
            seed=seed,
            examples=examples,
            discarded=0,
            regimes=[],
            layouts=[],
            refused=[],
            gradients=[],
            order=1,
            worst_error=0.0,
            power=None,
            seconds=seconds,
            notes=["no power: there is no gradient to check"],
        )
