"""Which examples are tried.

The kinds of example are a fixed list, so that none is left to luck. Only their sizes and
values are drawn.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from pytest_dlbench.checks import layouts
from pytest_dlbench.checks.arguments import Arguments, Sizes
from pytest_dlbench.checks.tensor_names import UPSTREAM
from pytest_dlbench.inputs import Dim

PLAIN = "standard values"
OFFSET = "non-zero mean"
NEGATIVE = "negative values"
TIES = "ties"
WHOLE = "whole numbers"
ZEROS = "exact zeros"
MASKED = "long masked runs"
TINY = "values 500 times smaller"
SPREAD = "values 8 times larger"
WIDE = "values 30 times larger"
LARGE = "values 300 times larger"

# Regimes in which only gross errors count, since much correct code loses digits there.
SCALES = {TINY: 0.002, SPREAD: 8, WIDE: 30, LARGE: 300}
_REGIMES = (OFFSET, NEGATIVE, TIES, TIES, WHOLE, ZEROS, ZEROS, TINY, SPREAD, WIDE, LARGE, LARGE)
_LAYOUTS = ("transposed", "sliced", "padded", "expanded", "channels_last")
_SMALL = (5, 7, 3, 6, 4, 9, 10, 11)
_MIDDLING = (17, 19, 13, 33, 23, 31, 37, 15)
_PRIMES = (13, 29, 61, 97, 131, 251, 509, 1021)
_ELEMENT_BUDGET = 2**16


@dataclass(frozen=True)
class Example:
    """Enough to fill every tensor.

    Attributes:
        layouts: The tensors that leave their timed layout.
        evaluation: Its backward pass runs in evaluation mode.
    """

    sizes: Sizes
    seed: int
    regime: str = PLAIN
    layouts: dict[str, str] = field(default_factory=dict)
    timed_values: bool = False
    evaluation: bool = False

    @property
    def only_tries_a_shape(self) -> bool:
        return self.regime == PLAIN and not self.layouts


def small_sizes(dims: Sequence[Dim], start: int = 0, choices: Sequence[int] = _SMALL) -> Sizes:
    """Unequal sizes, so that a transpose cannot hide in a square."""
    return {
        dim.name: dim.nearest(choices[(start + index) % len(choices)])
        for index, dim in enumerate(dims)
    }


def fallback_sizes(arguments: Arguments) -> list[Sizes]:
    """Sizes to fall back on when the reference refuses others, ending with the timed ones."""
    dims = arguments.dims
    options = [small_sizes(dims), small_sizes(dims, choices=[16]), arguments.timed_sizes]
    return [sizes for index, sizes in enumerate(options) if sizes not in options[:index]]


def plan(
    arguments: Arguments,
    strided: bool,
    backward: bool,
    seed: int,
    draw: Callable[[int, int], Sequence[int]],
) -> list[Example]:
    """One example or more of every kind: edge sizes, value regimes and layouts.

    `draw` takes a count and a seed, and gives that many numbers below 16.
    """
    dims = arguments.dims
    draws = iter(draw(64 * (1 + (len(dims) + len(arguments.slots)) // 3), seed))

    def small() -> Sizes:
        return small_sizes(dims, next(draws))

    def middling() -> Sizes:
        return _within_budget(arguments, small_sizes(dims, next(draws), _MIDDLING))

    shapes = [middling(), small(), small_sizes(dims, choices=[1])]
    shapes.append(_within_budget(arguments, small_sizes(dims, choices=(32, 16))))
    for dim in dims:
        shapes.append({**small(), dim.name: dim.nearest(1)})
        for size in _edges(dim, next(draws), next(draws)):
            others = small_sizes(dims, next(draws), (2, 3))
            shapes.append(_within_budget(arguments, {**others, dim.name: dim.nearest(size)}))
    kinds: list[tuple[Sizes, str, dict[str, str]]] = [
        (sizes, PLAIN, {}) for index, sizes in enumerate(shapes) if sizes not in shapes[:index]
    ]
    if any(slot.spec for slot in arguments.slots):
        for index, regime in enumerate(_REGIMES):
            repeat = regime in _REGIMES[:index] or regime in (OFFSET, WHOLE, SPREAD, WIDE)
            kinds.append((middling() if repeat else small(), regime, {}))
    for slot in arguments.slots:
        if slot.spec and slot.spec.mask and slot.dims:
            last = slot.dims[-1]
            long = {last.name: last.largest} if isinstance(last, Dim) else {}
            kinds.append((_within_budget(arguments, {**small(), **long}), MASKED, {}))
    if strided:
        kinds += [(small(), PLAIN, moved) for moved in _layout_changes(arguments, backward)]
    return [
        Example(sizes, seed * 1000 + index + 1, regime, moved)
        for index, (sizes, regime, moved) in enumerate(kinds)
    ]


def _edges(dim: Dim, first: int, second: int) -> list[int]:
    """The last sizes with and without a tail, one more beside a power of two, and a prime."""
    top = max((dim.largest - 1).bit_length() - 1, 1)
    power = 2 ** (top - first % min(top, 5))
    primes = [prime for prime in _PRIMES if prime <= dim.largest] or [2]
    tails = [2**top + 1, dim.largest - dim.multiple_of]
    return [*tails, 2**top, power + second % 2 * 2 - 1, primes[second % len(primes)]]


def _within_budget(arguments: Arguments, sizes: Sizes) -> Sizes:
    """Halve the largest dimension, keeping its tail, until the tensors are cheap to check."""

    def elements(sizes: Sizes) -> int:
        return max((math.prod(slot.shape(sizes)) for slot in arguments.slots), default=0)

    budget = max(_ELEMENT_BUDGET, 4 * elements(small_sizes(arguments.dims)))
    result = dict(sizes)
    while elements(result) > budget:
        halved = {dim.name: dim.nearest(result[dim.name] // 2 | 1) for dim in arguments.dims}
        shrinkable = [name for name in result if halved[name] < result[name]]
        if not shrinkable:
            break
        name = max(shrinkable, key=result.__getitem__)
        result[name] = halved[name]
    return result


def _layout_changes(arguments: Arguments, backward: bool) -> Iterator[dict[str, str]]:
    """One tensor at a time: refusing one tensor's layout could hide misreading another's."""
    for slot in arguments.slots:
        if slot.in_object and not slot.spec:
            continue  # Its object made it, and may rely on how it is laid out.
        shape = slot.shape({dim.name: dim.largest for dim in arguments.dims})
        if slot.layout != "contiguous" or slot.strides:
            yield {slot.name: "contiguous"}
        for layout in _LAYOUTS:
            # Expanding changes values, and those of a given tensor may have to stay as they are.
            changes_values = layout == "expanded" and (
                not slot.spec or slot.name in arguments.inplace
            )
            if layouts.applies(layout, shape) and layout != slot.layout and not changes_values:
                yield {slot.name: layout}
    if backward:
        for layout in (*_LAYOUTS, layouts.CONSTANT):
            if not (layout.startswith("expanded") and UPSTREAM in arguments.inplace):
                yield {UPSTREAM: layout}
