"""The lengths of the segments that an `Offsets` marks.

An example holds weights, which repeat as often as there are segments. So the same weights suit any
sizes, and each can be shrunk without the other.
"""

from collections.abc import Sequence

import numpy as np

from pytest_dlbench.checks.arguments import Sizes
from pytest_dlbench.dims import Dim, size_at
from pytest_dlbench.inputs import Offsets

DRAWN_WEIGHTS = 10
# For the timed shape, where no segment should be far longer than those that are timed.
UNEVEN: tuple[int, ...] = (3, 1, 0, 4, 2)
# One for each number that can be drawn. A fifth of the segments are empty, and some dwarf the rest.
_WEIGHTS = (1, 0, 2, 1, 3, 0, 4, 2, 5, 1, 8, 0, 3, 16, 6, 100)
_MOST_DESCRIBED = 8


def drawn_weights(numbers: Sequence[int]) -> tuple[int, ...]:
    return tuple(_WEIGHTS[number] for number in numbers)


def corner_weights(count: int) -> list[tuple[int, ...]]:
    """All in the first segment, all in the last, and the first and last empty."""
    rest = (0,) * (count - 1)
    return list(dict.fromkeys([(1, *rest), (*rest, 1), (0, *(1,) * (count - 2), 0)]))


def lengths(spec: Offsets, sizes: Sizes, weights: Sequence[int]) -> list[int]:
    """Beyond `min_length` each, they share the total by their weights, or evenly without any."""
    count = size_at(spec.segments, sizes)
    spare = size_at(spec.total, sizes) - count * spec.min_length
    repeated = np.resize(np.array(weights, np.int64), count)
    ends = np.cumsum(repeated if repeated.any() else np.ones(count, np.int64))
    shares = np.diff(ends * spare // ends[-1], prepend=0)
    return [spec.min_length + int(share) for share in shares]


def describe(spec: Offsets, sizes: Sizes, weights: Sequence[int]) -> str:
    """Such as "segments of 0 and 1 tokens"."""
    *first, last = map(str, lengths(spec, sizes, weights))
    unit = f" {spec.total.name}" if isinstance(spec.total, Dim) else ""
    if not first:
        return f"one segment of {last}{unit}"
    if len(first) >= _MOST_DESCRIBED:
        first = [*first[: _MOST_DESCRIBED - 1], "…"]
    return f"segments of {', '.join(first)} and {last}{unit}"
