"""One small forward pass in float64, which shows whether a model takes that, and its size."""

import math
from dataclasses import dataclass
from typing import Any

from pytest_dlbench.adapter import Part, SupportsAutograd, supports
from pytest_dlbench.checks import examples
from pytest_dlbench.checks.arguments import Arguments, Sizes, tree
from pytest_dlbench.checks.case import Case
from pytest_dlbench.checks.examples import Example
from pytest_dlbench.checks.faults import Fault
from pytest_dlbench.checks.model.passes import Passes
from pytest_dlbench.inputs import Dim

_MOST_LAYERS_OF_A_KERNEL = 6


@dataclass(frozen=True)
class Survey:
    """Attributes:
    example: Drawn, and small.
    activations: The elements that its parts return in all, for each element of its arguments.
    """

    example: Example
    activations: float


def is_deep(case: Case) -> bool:
    return sum(bool(part.variables) for part in case.parts) > _MOST_LAYERS_OF_A_KERNEL


def elements(arguments: Arguments, sizes: Sizes) -> int:
    return sum(math.prod(slot.shape(sizes)) for slot in arguments.slots) or 1


def _batch_first(arguments: Arguments) -> list[Dim]:
    return sorted(arguments.dims, key=lambda dim: dim.name != "batch")


def shrunk(arguments: Arguments, most: float) -> Sizes:
    """The timed sizes, with the batch cut until the arguments have so many elements."""
    sizes = arguments.timed_sizes
    for batch in _batch_first(arguments)[:1]:
        share = most / elements(arguments, sizes)
        sizes[batch.name] = min(batch.size, batch.nearest(max(2, int(batch.size * share))))
    return sizes


def take(case: Case, seed: int) -> Survey | None:
    """None if it does not run in float64."""
    from pytest_dlbench.checks import search

    dims, timed = _batch_first(case.arguments), case.arguments.timed_sizes
    regime, batch, *others = search.draws(64, seed)
    small = {dim.name: dim.nearest(2 + batch % 2) for dim in dims[:1]}
    # A network shrinks its input many times over, so only the batch may be tiny.
    rest = {
        dim.name: dim.nearest(dim.size - dim.size * draw // 32)
        for dim, draw in zip(dims[1:], others, strict=False)
    }
    passes, count = Passes(case), 0

    def add(_: str, leaf: Any) -> Any:
        nonlocal count
        if case.adapter.is_tensor(leaf):
            count += math.prod(case.adapter.describe(leaf).shape)
        return leaf

    def watch(part: Part, entering: bool, held: Any) -> Any:
        return held if entering else tree.replace(held, add)

    options = [small | rest, timed | small, timed]
    for sizes in (sizes for index, sizes in enumerate(options) if sizes not in options[:index]):
        example = Example(sizes, seed, examples.OFFSET if regime % 2 else examples.PLAIN)
        count = 0
        try:
            if supports(case.adapter, SupportsAutograd):
                request = passes.request(example, "forward")
                passes.run(passes.in_fp64, case.values(example, seed), request, watch)
        except Fault:
            continue
        return Survey(example, count / elements(case.arguments, sizes))
    return None
