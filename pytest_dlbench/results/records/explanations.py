"""Why a test is slower than its baseline. Times and counts are those of one call."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

# As for a verdict's outcome, any string will do at run time.
if TYPE_CHECKING:
    CauseKind = Literal[
        "added",
        "replaced",
        "more calls",
        "slower",
        "dtype",
        "strides",
        "shapes",
        "copy",
        "wait",
        "lost fusion",
        "graph break",
        "recompilation",
        "other kernel",
        "threads",
        "python",
        "stall",
    ]
else:
    CauseKind = str

# The causes account for a slowdown from this share on. A profile's times are good to about a tenth
# of a call, so a share cannot be held to much more.
_ENOUGH_ACCOUNTED = 0.6


@dataclass(frozen=True)
class Cause:
    """One difference between the sides that costs time.

    Attributes:
        text: One sentence that says it all but for the time, with the layers and the line.
        seconds: What it adds to a call.
        layers: The model's layers in which it costs most, if it is in a model.
        source: The "file:line" at which it costs most, if that is known.
    """

    kind: CauseKind
    text: str
    seconds: float
    layers: list[str] = field(default_factory=list)
    source: str | None = None


@dataclass(frozen=True)
class Total:
    """Something that was counted on both sides, such as copies. `unit` is "count" or "bytes"."""

    name: str
    unit: str
    old: float
    new: float


@dataclass(frozen=True)
class Explanation:
    """What profiles of the two sides show about a slowdown.

    Attributes:
        old_seconds, new_seconds: The two sides' times in the gate, with no profiler.
        causes: The three largest, in order.
        accounted: The share of the slowdown that those add up to. None without profiles.
        totals: What both sides' profilers counted, whether or not it differs.
        old_trace, new_trace: Where the framework's own traces are kept.
        reason: Why there are no profiles, or what they could not show.
    """

    old_seconds: float | None = None
    new_seconds: float | None = None
    causes: list[Cause] = field(default_factory=list)
    accounted: float | None = None
    totals: list[Total] = field(default_factory=list)
    old_trace: str | None = None
    new_trace: str | None = None
    reason: str | None = None

    @property
    def falls_short(self) -> bool:
        """Whether there are profiles, and what they show does not account for the slowdown."""
        return self.accounted is not None and self.accounted < _ENOUGH_ACCOUNTED
