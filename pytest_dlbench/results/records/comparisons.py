"""How a result stands against a baseline, or against its rivals."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from pytest_dlbench.results.records.timing import (
    Estimate,
)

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
    """A comparison with a baseline. Ratios are the new time over the old.

    Attributes:
        outcome: same, faster, slower, inconclusive, not compared, not comparable, new or missing.
        ratio: With the bounds that decided the outcome.
        limit: The slowdown that is allowed, as a fraction.
        detectable: The smallest slowdown that this comparison would have called slower.
        ratios: One for each pair of processes, or each process.
        memory: How peak memory passed its limit, if it did.
    """

    outcome: VerdictOutcome
    method: str | None = None
    ratio: Estimate | None = None
    limit: float | None = None
    detectable: float | None = None
    ratios: list[float] = field(default_factory=list)
    reason: str | None = None
    memory: str | None = None

    @property
    def regressed(self) -> bool:
        return self.outcome == "slower" or self.memory is not None

    @property
    def unproven(self) -> bool:
        """Inconclusive, with an estimate so far past the limit that it cannot be let through."""
        if self.outcome != "inconclusive" or self.ratio is None or self.limit is None:
            return False
        return self.ratio.value > 1 + 2 * self.limit

    @property
    def stale(self) -> bool:
        """The baseline is so slow that a large regression would not reach it."""
        return self.ratio is not None and self.ratio.high < 0.8


@dataclass(frozen=True)
class Standing:
    """A place in a contest. Contenders that cannot be told apart share a rank.

    Attributes:
        ratio: Its time over the fastest contender's, in the same rounds.
    """

    contest: str
    rank: int
    tied: bool
    ratio: Estimate
