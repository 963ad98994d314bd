"""How a result stands against a baseline, or against its rivals."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from pytest_dlbench.results.records.explanations import Explanation
from pytest_dlbench.results.records.timing import Estimate

# mypy holds the code to these words. At run time any string will do, since a later release may
# save one that this release does not know.
if TYPE_CHECKING:
    VerdictOutcome = Literal[
        "same",
        "faster",
        "slower",
        "inconclusive",
        "not compared",
        "not comparable",
        "new",
        "missing",
    ]
else:
    VerdictOutcome = str


@dataclass(frozen=True)
class Verdict:
    """The outcome of a comparison with a baseline. A ratio is the new time over the old.

    Attributes:
        outcome: "same", "faster", "slower" or "inconclusive" if the two times were compared.
            Otherwise "new" or "missing" if only one side has the benchmark, "not comparable" if
            they were measured differently, or "not compared" if a fault left it without a time.
        method: "side by side" or "stored numbers".
        ratio: The ratio, with the bounds that decided the outcome.
        limit: The slowdown that is allowed, as a fraction.
        detectable: The smallest slowdown, as a fraction, that would have been called slower.
        ratios: The ratio of each pair of processes, or of each process to the stored number.
        reason: Why nothing was decided, or what else a reader should know.
        memory: How memory passed its limit, in words, if it did.
        explanation: Why it is slower, if it is.
    """

    outcome: VerdictOutcome
    method: str | None = None
    ratio: Estimate | None = None
    limit: float | None = None
    detectable: float | None = None
    ratios: list[float] = field(default_factory=list)
    reason: str | None = None
    memory: str | None = None
    explanation: Explanation | None = None

    @property
    def regressed(self) -> bool:
        """Whether it is slower, or over the memory limit."""
        return self.outcome == "slower" or self.memory is not None

    @property
    def unproven(self) -> bool:
        """Whether it is inconclusive, and yet too far past the limit to be let through."""
        if self.outcome != "inconclusive" or self.ratio is None or self.limit is None:
            return False
        return self.ratio.value > 1 + 2 * self.limit

    @property
    def stale(self) -> bool:
        """Whether the baseline is so slow that a large regression would not reach it."""
        return self.ratio is not None and self.ratio.high < 0.8


@dataclass(frozen=True)
class Standing:
    """A benchmark's place in a contest.

    Attributes:
        contest: The id that its contenders share.
        rank: 1 for the fastest. Contenders that cannot be told apart share a rank.
        tied: Whether another contender has the same rank.
        ratio: Its time over the fastest contender's, in the same rounds.
    """

    contest: str
    rank: int
    tied: bool
    ratio: Estimate
