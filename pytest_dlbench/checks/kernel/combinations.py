"""Examples in which two things come together that the plan tries only apart.

They are a size corner with extreme values, logits with their labels, and one input's gradient with
another input that needs none.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from pytest_dlbench.checks import examples, thresholds
from pytest_dlbench.checks.arguments import Arguments, Sizes
from pytest_dlbench.checks.examples import Example
from pytest_dlbench.checks.kernel import confident
from pytest_dlbench.checks.kernel.example_checker import ExampleChecker

# A corner's tensors have at most this many elements together, or as many as a small example's.
_CORNER_ELEMENTS = 2**13
# Where an example is dear, a corner gets only this scale. Its exponentials overflow every dtype.
_ONE_SCALE = examples.LARGE_30
# A module may have dozens of parameters. Beyond this many sources, they are frozen in groups.
_MOST_FROZEN_IN_TURN = 6
# An example with frozen inputs has up to this many elements, which takes some milliseconds.
_FROZEN_ELEMENTS = 2**15


def plan(checker: ExampleChecker, planned: Sequence[Example]) -> list[Example]:
    """The examples to add to those that are `planned`."""
    from pytest_dlbench.checks import search

    if not planned:
        return []
    arguments = checker.case.arguments
    small = examples.element_count(arguments, examples.small_sizes(arguments.dims))
    is_dear = small >= thresholds.HOST_EXAMPLE
    added = [
        *_corners(arguments, planned, is_dear),
        *_confident(checker, planned[0].sizes),
        *_frozen(checker, is_dear),
    ]
    last = max(example.seed for example in planned)
    numbered = (replace(example, seed=last + number) for number, example in enumerate(added, 1))
    return [examples.with_segments(arguments, example, search.draws) for example in numbered]


def _corners(arguments: Arguments, planned: Sequence[Example], is_dear: bool) -> Iterator[Example]:
    """Each dimension at its least and the others large, at the scales that the plan has."""
    if not any(spec.floating for spec in arguments.specs):
        return
    compiles = arguments.adapter.compiles_each_shape
    regimes = {example.regime for example in planned}
    wanted = [_ONE_SCALE] if is_dear or compiles else examples.SCALES
    least = {dim.name: dim.nearest(1) for dim in arguments.dims if dim.nearest(1) != dim.size}
    if compiles:
        shapes = _planned_corners(least, planned)
    else:
        timed = arguments.timed_sizes
        shapes = [_within_budget(arguments, timed | {name: size}) for name, size in least.items()]
    for sizes in shapes:
        yield from (Example(sizes, 0, regime) for regime in wanted if regime in regimes)


def _planned_corners(least: Sizes, planned: Sequence[Example]) -> list[Sizes]:
    """A few shapes that have every least size between them, and are compiled already."""
    shapes: list[Sizes] = []
    for name, size in least.items():
        if not any(sizes[name] == size for sizes in shapes):
            shapes += [one.sizes for one in planned if one.sizes[name] == size][:1]
    return shapes


def _within_budget(arguments: Arguments, sizes: Sizes) -> Sizes:
    least = examples.element_count(arguments, examples.least_sizes(arguments))
    return examples.halved_to(arguments, sizes, max(_CORNER_ELEMENTS, least))


def _confident(checker: ExampleChecker, sizes: Sizes) -> Iterator[Example]:
    found = confident.pairs(checker.case.arguments, sizes)
    if not (found and checker.first.has_backward):
        return
    # Stock code for binary labels rounds the sigmoid first. Only a reference's own gradient can
    # show that more is expected.
    has_own_gradients = checker.oracles["backward"].differenced is None
    if has_own_gradients or all(pair.axis is not None for pair in found):
        yield Example(sizes, 0, examples.CONFIDENT)


def _frozen(checker: ExampleChecker, is_dear: bool) -> Iterator[Example]:
    """Each source frozen in turn, and then each as the only one that is not."""
    sources = checker.first.sources
    # JAX and TensorFlow do not tell a backward pass which of its results are needed.
    if checker.case.adapter.compiles_each_shape or not checker.first.has_backward:
        return
    count = min(len(sources), 2 if is_dear else _MOST_FROZEN_IN_TURN)
    groups = [sources[start::count] for start in range(count)]
    others = [tuple(name for name in sources if name not in group) for group in groups]
    example = checker.probe
    if not is_dear and example.sizes != checker.case.timed.sizes:
        example = replace(example, sizes=_with_tails(checker.case.arguments))
    for frozen in dict.fromkeys([*groups, *others]):
        if 0 < len(frozen) < len(sources):
            yield replace(example, frozen=frozen)


def _with_tails(arguments: Arguments) -> Sizes:
    """Sizes that span several of a kernel's blocks, and end one short of the last."""
    sizes = examples.halved_to(arguments, arguments.timed_sizes, _FROZEN_ELEMENTS)
    shorter = {dim.name: dim.nearest(sizes[dim.name] - dim.multiple_of) for dim in arguments.dims}
    return arguments.possible(shorter)
