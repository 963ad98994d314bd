"""Which examples are tried.

The kinds of example are a fixed list, so that none is left to luck. Only their sizes and
values are drawn.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from pytest_dlbench.checks import layouts, segments, thresholds
from pytest_dlbench.checks.arguments import Arguments, Sizes, Slot
from pytest_dlbench.checks.tensor_names import UPSTREAM
from pytest_dlbench.dims import Dim, Size, dims_in, size_at
from pytest_dlbench.inputs import Offsets

# The regimes, which are the kinds of values. Messages and records show these words.
PLAIN = "standard values"
OFFSET = "non-zero mean"
NEGATIVE = "negative values"
TIES = "ties"
WHOLE = "whole numbers"
ZEROS = "exact zeros"
MASKED = "long masked runs"
CONFIDENT = "logits that agree with their labels"
TINY = "values 500 times smaller"
LARGE_8 = "values 8 times larger"
LARGE_30 = "values 30 times larger"
LARGE_300 = "values 300 times larger"

# Regimes in which only gross errors count, since much correct code loses digits there. They show
# the catalogue's faults of the kinds "far values" and "overflow".
SCALES = {TINY: 0.002, LARGE_8: 8, LARGE_30: 30, LARGE_300: 300}

# Sizes are unequal, so that a transpose cannot hide in a square.
_SMALL = (5, 7, 3, 6, 4, 9, 10, 11)
_MEDIUM = (17, 19, 13, 33, 23, 31, 37, 15)
# Whole blocks with no tail, and the sizes of the other dimensions while one is at an edge.
_POWERS_OF_TWO = (32, 16)
_BESIDE_AN_EDGE = (2, 3)
_PRIMES = (13, 29, 61, 97, 131, 251, 509, 1021)
# The size to fall back on, which code that needs aligned sizes is likely to take.
_ALIGNED = 16
# An edge is drawn beside one of this many of the largest powers of two.
_TOP_POWERS = 5
# A drawn tensor may have this many elements, or so many times those of a small example's.
_ELEMENT_BUDGET = 2**16
_BUDGET_IN_SMALL_EXAMPLES = 4

_REGIMES_AND_SIZES = (
    (OFFSET, _MEDIUM),
    (NEGATIVE, _SMALL),
    (TIES, _SMALL),
    (TIES, _MEDIUM),
    (WHOLE, _MEDIUM),
    (ZEROS, _SMALL),
    (ZEROS, _MEDIUM),
    (TINY, _SMALL),
    (LARGE_8, _MEDIUM),
    (LARGE_30, _MEDIUM),
    (LARGE_300, _SMALL),
    (LARGE_300, _MEDIUM),
)
_LAYOUTS = (
    layouts.TRANSPOSED,
    layouts.SLICED,
    layouts.PADDED,
    layouts.EXPANDED,
    layouts.CHANNELS_LAST,
)
# A plan needs at most 64 drawn numbers, and as many more for each three dimensions and tensors.
_DRAWS = 64
# A plan has fewer examples than this, so two runs' examples share no seed.
_SEEDS_PER_RUN = 1000


@dataclass(frozen=True)
class Example:
    """One set of inputs, as the sizes, the seed and the kind of values that fill every tensor.

    Attributes:
        layouts: The tensors that leave their timed layout, and the layout that each takes.
        segments: For each `Offsets`, the weights of its segments' lengths. With none they are even.
        distinct: The integer tensors that repeat no value, though they are not declared so.
        timed_values: Whether it has the very values that are timed, parameters included.
        evaluation: Whether its backward pass runs in evaluation mode.
        frozen: The inputs and parameters that need no gradient in it, though they usually do.
        on_device: Whether its large tensors are drawn on the device, and never reach the host.
    """

    sizes: Sizes
    seed: int
    regime: str = PLAIN
    layouts: dict[str, str] = field(default_factory=dict)
    timed_values: bool = False
    evaluation: bool = False
    on_device: bool = False
    segments: dict[Offsets, tuple[int, ...]] = field(default_factory=dict)
    distinct: frozenset[str] = frozenset()
    frozen: tuple[str, ...] = ()

    @property
    def only_tries_a_shape(self) -> bool:
        return self.regime == PLAIN and not self.layouts and not self.frozen


def small_sizes(dims: Sequence[Dim], start: int = 0, choices: Sequence[int] = _SMALL) -> Sizes:
    """The dimensions take the `choices` in turn, from `start`, as nearly as each allows."""
    return {
        dim.name: dim.nearest(choices[(start + index) % len(choices)])
        for index, dim in enumerate(dims)
    }


def least_sizes(arguments: Arguments) -> Sizes:
    """Small sizes, and where fixed ones make even those dear, as few as still have two rows."""
    dims = arguments.dims
    small = small_sizes(dims)
    if element_count(arguments, small) < thresholds.HOST_EXAMPLE:
        return arguments.possible(small)
    return arguments.possible(small_sizes(dims, choices=_BESIDE_AN_EDGE))


def describe_sizes(sizes: Sizes) -> str:
    return ", ".join(f"{name}={size}" for name, size in sizes.items()) or "the timed shape"


def fallback_sizes(arguments: Arguments) -> list[Sizes]:
    """Sizes to fall back on when the reference refuses others, ending with the timed ones."""
    dims = arguments.dims
    aligned = arguments.possible(small_sizes(dims, choices=[_ALIGNED]))
    return _without_repeats([least_sizes(arguments), aligned, arguments.timed_sizes])


def element_count(arguments: Arguments, sizes: Sizes) -> int:
    """In all the tensor arguments together."""
    return sum(math.prod(slot.shape(sizes)) for slot in arguments.slots) or 1


def halved(arguments: Arguments, sizes: Sizes) -> Sizes:
    """With half of the elements, or as near to that as the dimensions allow."""
    return halved_to(arguments, sizes, element_count(arguments, sizes) / 2)


def halved_to(arguments: Arguments, sizes: Sizes, most_elements: float) -> Sizes:
    """The largest dimension is halved until the arguments have so many elements, or none can be."""
    result = dict(sizes)
    while element_count(arguments, result) > most_elements:
        halves = {dim.name: dim.nearest(result[dim.name] // 2) for dim in arguments.dims}
        shrinkable = [name for name in result if halves[name] < result[name]]
        if not shrinkable:
            break
        name = max(shrinkable, key=result.__getitem__)
        result[name] = halves[name]
    return arguments.possible(result)


def plan(
    arguments: Arguments,
    strided: bool,
    backward: bool,
    seed: int,
    draw: Callable[[int, int], Sequence[int]],
) -> list[Example]:
    """One example or more of every kind: edge sizes, value regimes and layouts.

    Args:
        strided: Whether the framework's tensors have layouts.
        backward: Whether there is an upstream gradient, whose layout is varied too.
        draw: Takes a count and a seed, and gives that many numbers below 16.
    """
    count = _DRAWS * (1 + (len(arguments.dims) + len(arguments.slots)) // 3)
    kind = _FewSizes if arguments.adapter.compiles_each_shape else _DrawnSizes
    drawn = kind(arguments, iter(draw(count, seed)))
    planned = [Example(sizes, seed) for sizes in _without_repeats(drawn.shapes())]
    if arguments.specs:
        for regime, choices in _REGIMES_AND_SIZES:
            sizes = drawn.small() if choices == _SMALL else drawn.medium()
            planned.append(Example(sizes, seed, regime))
    for slot in arguments.slots:
        if slot.spec and slot.spec.mask and slot.dims:
            planned.append(Example(drawn.long_in(slot.dims[-1]), seed, MASKED))
    if strided:
        for changed in _layout_changes(arguments, backward):
            planned.append(Example(drawn.small(), seed, layouts=changed))
    planned += [replace(example, seed=seed) for example in _of_segments(arguments, drawn)]
    numbered = (
        replace(
            example, sizes=arguments.possible(example.sizes), seed=seed * _SEEDS_PER_RUN + number
        )
        for number, example in enumerate(planned, 1)
    )
    return [with_segments(arguments, example, draw) for example in numbered]


def offsets_of(arguments: Arguments) -> list[Offsets]:
    return list(dict.fromkeys(spec for spec in arguments.specs if isinstance(spec, Offsets)))


def with_segments(
    arguments: Arguments, example: Example, draw: Callable[[int, int], Sequence[int]]
) -> Example:
    """With drawn segments for each `Offsets` that has none yet."""
    drawn = {}
    for number, spec in enumerate(offsets_of(arguments)):
        numbers = draw(_DRAWS, example.seed // _SEEDS_PER_RUN + number)
        start = example.seed * segments.DRAWN_WEIGHTS // 2
        own = [numbers[(start + at) % len(numbers)] for at in range(segments.DRAWN_WEIGHTS)]
        drawn[spec] = segments.drawn_weights(own)
    return replace(example, segments=drawn | example.segments)


def _of_segments(arguments: Arguments, drawn: "_DrawnSizes") -> Iterator[Example]:
    """Each fixed kind of segments, in ordinary sizes and in a long total."""
    for spec in offsets_of(arguments):
        for sizes in (drawn.medium(), drawn.long_in(spec.total)):
            sizes = arguments.possible(sizes)
            for weights in segments.corner_weights(size_at(spec.segments, sizes)):
                yield Example(sizes, 0, segments={spec: weights})


class _DrawnSizes:
    """Makes the sizes of a plan's examples from a stream of drawn numbers."""

    def __init__(self, arguments: Arguments, draws: Iterator[int]) -> None:
        self._arguments = arguments
        self._dims = arguments.dims
        self._draws = draws

    def small(self) -> Sizes:
        return small_sizes(self._dims, next(self._draws))

    def medium(self) -> Sizes:
        return self._within_budget(small_sizes(self._dims, next(self._draws), _MEDIUM))

    def long_in(self, size: Size) -> Sizes:
        """Small sizes, but the largest for this dimension."""
        largest = {dim.name: dim.nearest(dim.largest) for dim in dims_in(size)}
        return self._within_budget({**self.small(), **largest})

    def shapes(self) -> list[Sizes]:
        """Sizes that are tried for their own sake: ordinary ones, then each dimension's edges."""
        dims = self._dims
        shapes = [
            self.medium(),
            self.small(),
            small_sizes(dims, choices=[1]),
            self._within_budget(small_sizes(dims, choices=_POWERS_OF_TWO)),
        ]
        for dim in dims:
            shapes.append({**self.small(), dim.name: dim.nearest(1)})
            for size in self._edges(dim):
                others = small_sizes(dims, next(self._draws), _BESIDE_AN_EDGE)
                shapes.append(self._within_budget({**others, dim.name: dim.nearest(size)}))
        return shapes

    def _edges(self, dim: Dim) -> list[int]:
        """The last sizes with and without a tail, one more beside a power of two, and a prime."""
        first = next(self._draws)
        second = next(self._draws)
        top = _top_exponent(dim)
        power = 2 ** (top - first % min(top, _TOP_POWERS))
        beside_power = power + 1 if second % 2 else power - 1
        primes = [prime for prime in _PRIMES if prime <= dim.largest] or [2]
        with_tails = [2**top + 1, dim.largest - dim.multiple_of]
        return [*with_tails, 2**top, beside_power, primes[second % len(primes)]]

    def _within_budget(self, sizes: Sizes) -> Sizes:
        """Halve the largest dimension, keeping it odd, until the tensors are cheap to check."""
        result = dict(sizes)
        while not self._is_cheap(result):
            halved = {dim.name: dim.nearest(result[dim.name] // 2 | 1) for dim in self._dims}
            shrinkable = [name for name in result if halved[name] < result[name]]
            if not shrinkable:
                break
            name = max(shrinkable, key=result.__getitem__)
            result[name] = halved[name]
        return result

    def _is_cheap(self, sizes: Sizes) -> bool:
        small = self._most_elements(small_sizes(self._dims))
        return self._most_elements(sizes) <= max(_ELEMENT_BUDGET, _BUDGET_IN_SMALL_EXAMPLES * small)

    def _most_elements(self, sizes: Sizes) -> int:
        slots = (*self._arguments.slots, *self._arguments.sources)
        sizes = self._arguments.possible(sizes)
        return max((math.prod(slot.shape(sizes)) for slot in slots), default=0)


class _FewSizes(_DrawnSizes):
    """For a framework in which a new shape costs far more than new values do.

    The regimes share two shapes, and each other shape has several dimensions at an edge at once.
    """

    def __init__(self, arguments: Arguments, draws: Iterator[int]) -> None:
        super().__init__(arguments, draws)
        self._medium = super().medium()

    def small(self) -> Sizes:
        """The sizes that the check tries first of all, so they cost nothing here."""
        return small_sizes(self._dims)

    def medium(self) -> Sizes:
        return self._medium

    def shapes(self) -> list[Sizes]:
        """Ordinary sizes, each dimension's least, and its shortest and longest tail."""
        shortest_tails = {dim: 2 ** _top_exponent(dim) + 1 for dim in self._dims}
        longest_tails = {dim: dim.largest - dim.multiple_of for dim in self._dims}
        return [
            self.medium(),
            self.small(),
            *self._least_beside_whole_blocks(),
            *self._packed(shortest_tails),
            *self._packed(longest_tails),
        ]

    def _least_beside_whole_blocks(self) -> Iterator[Sizes]:
        """Half of the dimensions at their least and half with no tail, and then the reverse."""
        # One size of 1 can hide a fault at another, so which go together varies with the seed.
        dims = sorted(self._dims, key=lambda _: next(self._draws))
        whole = {dim.name: dim.nearest(2 ** _top_exponent(dim)) for dim in self._dims}
        for least in (dims[::2], dims[1::2]):
            yield self._within_budget(whole | {dim.name: dim.nearest(1) for dim in least})

    def _packed(self, edges: dict[Dim, int]) -> Sequence[Sizes]:
        """As few shapes as hold these sizes. No size is cut to make room for another."""
        others = small_sizes(self._dims, next(self._draws), _BESIDE_AN_EDGE)
        shapes: list[dict[str, int]] = []
        for dim, size in edges.items():
            edge = {dim.name: dim.nearest(size)}
            if with_room := [sizes for sizes in shapes if self._is_cheap(sizes | edge)]:
                with_room[0].update(edge)
            else:
                shapes.append(dict(self._within_budget({**others, **edge})))
        return shapes


def _top_exponent(dim: Dim) -> int:
    """That of the last power of two below the largest size."""
    return max((dim.largest - 1).bit_length() - 1, 1)


def _without_repeats(options: list[Sizes]) -> list[Sizes]:
    return [sizes for index, sizes in enumerate(options) if sizes not in options[:index]]


def _layout_changes(arguments: Arguments, backward: bool) -> Iterator[dict[str, str]]:
    """One tensor at a time: refusing one tensor's layout could hide misreading another's."""
    for slot in arguments.slots:
        for layout in _other_layouts(arguments, slot):
            yield {slot.name: layout}
    if backward:
        for layout in (*_LAYOUTS, layouts.CONSTANT):
            if not (layouts.is_expanded(layout) and UPSTREAM in arguments.inplace):
                yield {UPSTREAM: layout}


def _other_layouts(arguments: Arguments, slot: Slot) -> Iterator[str]:
    if slot.is_derived or (slot.in_object and not slot.spec):
        return  # Its function or object made it, and may rely on how it is laid out.
    if slot.layout != layouts.CONTIGUOUS or slot.strides:
        yield layouts.CONTIGUOUS
    # Expanding changes values, which a given tensor may need, and leaves no room for a write.
    can_expand = (
        slot.spec is not None and not slot.has_structure and slot.name not in arguments.inplace
    )
    shape = slot.shape({dim.name: dim.largest for dim in arguments.dims})
    for layout in _LAYOUTS:
        is_new = layout != slot.layout and layouts.applies(layout, shape)
        if is_new and (can_expand or not layouts.is_expanded(layout)):
            yield layout
