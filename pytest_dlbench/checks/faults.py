"""The ways in which an example can end, other than by passing."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pytest_dlbench.adapter import Array, Shape

# From here on, a percentage has too many digits to read.
_LARGEST_PERCENTAGE = 1e4
_LONGEST_SUMMARY = 300


@dataclass(frozen=True)
class Place:
    """Where a part lies in a tensor of this shape: its positions along each axis."""

    shape: Shape
    positions: Sequence[Sequence[int]]


class Fault(Exception):
    """The code is wrong on this example.

    Attributes:
        claim: The start of the sentence, such as "gradient of input 1 is wrong".
        detail: What follows the example's description.
        evidence: Gives the code's tensor and the right one, if they are to be had.
        place: Where the evidence lies in the code's tensor, if it is only a part of that.
        doubtful: Unlucky values could explain it, so it counts only if it happens with others too.
        must_repeat: Too large for noise, so it also counts if the same values do not repeat it.
    """

    def __init__(
        self,
        claim: str,
        detail: str,
        *,
        tensor: str | None = None,
        evidence: Callable[[], tuple[Array, Array] | None] = lambda: None,
        advice: str = "",
        doubtful: bool = False,
    ) -> None:
        super().__init__(claim)
        self.claim = claim
        self.detail = detail
        self.tensor = tensor
        self.evidence = evidence
        self.advice = advice
        self.doubtful = doubtful
        self.must_repeat = False
        self.place: Place | None = None


class WrongSlope(Fault):
    """At a kink, the gradient does not lie between the slopes on its two sides."""


class MemoryFault(Fault):
    """The code misuses memory, or is registered wrongly. That shows without a right answer."""


class Discard(Exception):
    """There is no right answer to compare with. With `for_shape`, another shape may have one."""

    def __init__(self, reason: str, for_shape: bool = False) -> None:
        super().__init__(reason)
        self.for_shape = for_shape


class UnknownRange(Discard):
    """The reference cannot tell whether correct code overflows the timed precision here."""


class Refusal(Exception):
    """The kernel raised on an unusual layout, which is not a wrong answer."""


def beyond(error: float, allowed: float, where: str = "") -> str:
    """As in "off by 3%, allowed 1%", with enough digits to tell the two apart."""
    digits = next((n for n in (2, 3) if percent(error, n) != percent(allowed, n)), 4)
    return f"off by {percent(error, digits)}{where}, allowed {percent(allowed, digits)}"


def percent(fraction: float, digits: int = 2) -> str:
    """Without an exponent, in the range that people read."""
    if not fraction < _LARGEST_PERCENTAGE:
        return f"{fraction:.1e} times its size"
    rounded = float(f"{100 * fraction:.{digits}g}")
    return f"{rounded:f}".rstrip("0").rstrip(".") + "%"


def summary(error: BaseException) -> str:
    """An exception's type and message, on one line."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return f"{type(error).__name__}: {' '.join(lines)[:_LONGEST_SUMMARY]}".removesuffix(": ")
