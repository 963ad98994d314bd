"""One small forward pass in float64, which shows whether a model takes that, and its size."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

from pytest_dlbench.adapter import Part, SupportsAutograd, Tensor, supports
from pytest_dlbench.checks import examples
from pytest_dlbench.checks.arguments import Arguments, Sizes, tree
from pytest_dlbench.checks.case import Case
from pytest_dlbench.checks.examples import Example, element_count
from pytest_dlbench.checks.faults import Fault
from pytest_dlbench.checks.model.passes import Passes, again_if_narrowed
from pytest_dlbench.inputs import Dim

# Rounding grows with depth, until a correct network's gradients are far from float64's and only a
# check layer by layer can tell anything. The boundary is empirical.
_MOST_LAYERS_OF_A_KERNEL = 6
# Batch norm has nothing to go by in a batch of one.
_SMALLEST_BATCH = 2


@dataclass(frozen=True)
class Survey:
    """A small drawn example that a model takes in float64.

    `activations` is how many elements its parts return in all, for each element of its arguments.
    `fits_in_fp64` says whether there is memory for a forward pass in float64 at the timed shape.
    """

    example: Example
    activations: float
    fits_in_fp64: bool = True


def is_deep(case: Case) -> bool:
    if case.quantises_activations:
        return True  # Only a check layer by layer can allow for that rounding where it is done.
    return sum(bool(part.variables) for part in case.parts) > _MOST_LAYERS_OF_A_KERNEL


def with_smaller_batch(arguments: Arguments, most_elements: float) -> Sizes:
    """The timed sizes, with the batch cut until the arguments have so many elements."""
    sizes = arguments.timed_sizes
    if not arguments.dims:
        return sizes
    batch = _batch_first(arguments)[0]
    share = most_elements / element_count(arguments, sizes)
    wanted = max(_SMALLEST_BATCH, int(batch.size * share))
    return arguments.possible(sizes | {batch.name: min(batch.size, batch.nearest(wanted))})


def survey_model(case: Case, seed: int) -> Survey | None:
    """None if it does not run in float64, even with its narrow parts in other dtypes."""
    for example in _candidates(case.arguments, seed):
        if not supports(case.adapter, SupportsAutograd):
            return Survey(example, activations=0.0)
        try:
            activations = again_if_narrowed(partial(_count_activations, case, example))
        except Fault:
            continue
        return Survey(example, activations / element_count(case.arguments, example.sizes))
    return None


def _batch_first(arguments: Arguments) -> list[Dim]:
    return sorted(arguments.dims, key=lambda dim: dim.name != "batch")


def _candidates(arguments: Arguments, seed: int) -> list[Example]:
    """From the smallest to the timed shape, since a model may take only some sizes."""
    from pytest_dlbench.checks import search

    dims = _batch_first(arguments)
    timed = arguments.timed_sizes
    regime_draw, batch_draw, *other_draws = search.draws(64, seed)
    batch = {dim.name: dim.nearest(_SMALLEST_BATCH + batch_draw % 2) for dim in dims[:1]}
    # A network shrinks its input many times over, so only the batch may be tiny. A draw is below
    # 16, so each other size loses less than half.
    others = {
        dim.name: dim.nearest(dim.size - dim.size * draw // 32)
        for dim, draw in zip(dims[1:], other_draws, strict=False)
    }
    regime = examples.OFFSET if regime_draw % 2 else examples.PLAIN
    candidates: list[Example] = []
    for sizes in map(arguments.possible, (batch | others, timed | batch, timed)):
        if all(sizes != earlier.sizes for earlier in candidates):
            candidates.append(Example(sizes, seed, regime))
    return candidates


def _count_activations(case: Case, example: Example) -> int:
    """The same pass shows whether a part fills a container that it is handed."""
    total = 0
    calls: list[tuple[Any, list[Tensor]]] = []

    def count_results(part: Part, entering: bool, held: Any) -> Any:
        nonlocal total
        if entering:
            calls.append((held, _tensors_in(case, held)))
            return held
        arguments, before = calls.pop()
        if list(map(id, _tensors_in(case, arguments))) != list(map(id, before)):
            case.fills_containers = True
        total += sum(math.prod(case.adapter.describe(t).shape) for t in _tensors_in(case, held))
        return held

    passes = Passes(case)
    request = passes.request(example, "forward")
    passes.run(passes.in_fp64, case.values(example, example.seed), request, count_results)
    return total


def _tensors_in(case: Case, held: Any) -> list[Tensor]:
    """Those in containers, which are the ones that a boundary sees."""
    found = []

    def keep(_: str, leaf: Any) -> Any:
        if case.adapter.is_tensor(leaf):
            found.append(leaf)
        return leaf

    tree.replace(held, keep)
    return found
