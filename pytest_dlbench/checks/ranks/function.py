"""A function on ranks against NumPy. Every rank draws the inputs of all, and judges its own."""

import inspect
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from pytest_dlbench.adapter import Adapter, Array, SupportsAutograd, Tensor, require
from pytest_dlbench.benchmark.call import Call
from pytest_dlbench.benchmark.ranks.timer import agree
from pytest_dlbench.benchmark.ranks.world import Ranks
from pytest_dlbench.checks import examples, finite_differences, tolerance, values
from pytest_dlbench.checks.arguments import Arguments, tree
from pytest_dlbench.checks.closeness import first_fault
from pytest_dlbench.checks.examples import Example
from pytest_dlbench.checks.explanation import cannot_vouch, failed
from pytest_dlbench.checks.faults import Fault, beyond
from pytest_dlbench.checks.precision import FORMATS
from pytest_dlbench.checks.process import own_numpy
from pytest_dlbench.checks.tolerance import Errors
from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.results.records import Check
from pytest_dlbench.settings import Cell, fraction

_REGIMES = (examples.PLAIN, examples.OFFSET, examples.WHOLE)
_DRAWN, _DIRECTIONS, _STEP = 5, 3, 1e-6
# Larger examples have their outputs checked, and no finite differences taken.
_MOST_FOR_SLOPES = 2**22

Arrays = Mapping[str, Array]


class FunctionCheck:
    """Args:
    gradients: Whether to check them. The loss is the sum of every rank's.
    sizes: Further sizes to try for the first `Dim`, such as 0.
    """

    def __init__(
        self,
        adapter: Adapter,
        cell: Cell,
        ranks: Ranks,
        call: Call,
        seed: int,
        gradients: bool,
        sizes: Sequence[int] = (),
    ) -> None:
        self._adapter, self._cell, self._ranks, self._call = adapter, cell, ranks, call
        self._seed, self._sizes = seed, sizes
        self.arguments = Arguments(adapter, call.args, call.kwargs)
        if not self.arguments.slots or not all(slot.spec for slot in self.arguments.slots):
            raise DlbenchError("On ranks, give each tensor as an Input, so that all can draw it.")
        self.sources = self.arguments.differentiated if gradients else []
        self.timed = Example(self.arguments.timed_sizes, seed)
        self.overwritten: set[str] = set()
        self.outputs: dict[str, str] = {}
        self.first_call = 0.0
        self._usual: dict[str, float] = {}  # Each output's size at the timed shape.
        allowed = fraction(call.tolerance) if call.tolerance else 0.0
        self._floor = max(FORMATS[cell.precision].floor, allowed)
        self._started, self._error, self._count = time.perf_counter(), 0.0, 0

    def drawn(self, example: Example, rank: int) -> dict[str, Array]:
        own = replace(example, seed=example.seed * 4099 + rank)
        return {s.name: values.argument(s, own, self._cell.dtype) for s in self.arguments.slots}

    def staged(self, example: Example) -> dict[str, Tensor]:
        arrays, dtype = self.drawn(example, self._ranks.rank), self._cell.dtype
        return {
            slot.name: self._adapter.tensor(
                arrays[slot.name], slot.dtype or dtype, self._ranks.device
            )
            for slot in self.arguments.slots
        }

    def forward(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """A function that returns no tensor has left its result in its first."""
        args, kwargs = self.arguments.fill(tensors)
        leaves = [
            leaf.value for leaf in tree.outputs(self._adapter, self._call.fn(*args, **kwargs))
        ]
        found = [leaf for leaf in leaves if self._adapter.is_tensor(leaf)]
        return _named(found or [next(iter(tensors.values()))])

    def recorded(self, tensors: Mapping[str, Tensor]) -> Any:
        def run(sources: Sequence[Tensor]) -> dict[str, Tensor]:
            given = {**tensors, **dict(zip(self.sources, sources, strict=True))}
            return self.forward({name: self._adapter.copy(t) for name, t in given.items()})

        autograd = require(self._adapter, SupportsAutograd)
        return autograd.record(run, [tensors[name] for name in self.sources])

    def upstream(self, tape: Any, example: Example) -> dict[str, Tensor]:
        infos = {name: self._adapter.describe(tape.outputs[name]) for name in sorted(tape.tracked)}
        rank = self._ranks.rank
        return {
            name: self._adapter.tensor(
                self._weights(example, name, i.shape, rank), i.dtype, i.device
            )
            for name, i in infos.items()
        }

    def _weights(self, example: Example, name: str, shape: tuple[int, ...], rank: int) -> Array:
        return values.upstream(example, f"{name} on {rank}", shape, self._cell.dtype)

    def verify(self) -> Check:
        if self._call.reference is None:
            advice = "Give reference=, a NumPy function of every rank's inputs, stacked"
            raise cannot_vouch("on ranks it needs a reference", advice, self._seed)
        for example in (self.timed, *self._examples()):
            self.judge(example, self.staged(example))
        notes = [] if self.sources else ["no power: only outputs were checked"]
        return Check(
            against="NumPy reference" + ", finite differences" * bool(self.sources),
            seed=self._seed,
            examples=self._count,
            discarded=0,
            regimes=list(_REGIMES),
            layouts=[],
            refused=[],
            gradients=list(self.sources),
            order=1,
            worst_error=self._error,
            power=self._slope_tolerance if self.sources else None,
            seconds=time.perf_counter() - self._started,
            notes=notes,
        )

    def _examples(self) -> Iterator[Example]:
        """Fewer elements than ranks, one more than ranks, and drawn sizes."""
        from pytest_dlbench.checks import search

        dims, count = self.arguments.dims, self._ranks.size
        draws = iter(search.draws(3 * _DRAWN * len(dims) + 1, self._seed))
        every = [{dim.name: dim.nearest(size) for dim in dims} for size in (1, count + 1)]
        for index in range(_DRAWN):
            drawn = (
                (next(draws) * 256 + next(draws) * 16 + next(draws)) >> 2 * index for _ in dims
            )
            every.append({d.name: d.nearest(n + 1) for d, n in zip(dims, drawn, strict=True)})
        every += [{**every[0], dims[0].name: size} for size in self._sizes]
        for index, sizes in enumerate(every, 1):
            yield Example(sizes, self._seed + index, _REGIMES[index % len(_REGIMES)])

    def call_once(self, example: Example, tensors: Mapping[str, Tensor]) -> dict[str, Array]:
        """Notes what it overwrites, what it returns, and how long the first call takes."""
        adapter, start = self._adapter, time.perf_counter()
        with adapter.no_gradients():
            found = self.forward(tensors)
        got = {name: adapter.to_numpy(tensor) for name, tensor in found.items()}
        if not self.first_call:
            self.first_call = time.perf_counter() - start
            infos = {name: adapter.describe(tensor) for name, tensor in found.items()}
            self.outputs = {name: f"{i.dtype}{list(i.shape)}" for name, i in infos.items()}
        own = self.drawn(example, self._ranks.rank)
        changed = [n for n, t in tensors.items() if not np.array_equal(adapter.to_numpy(t), own[n])]
        # Also a meeting, which finds a rank that has skipped a collective before the next call.
        self.overwritten.update(*self._ranks.share(changed, "the end of a call"))
        return got

    def judge(self, example: Example, tensors: Mapping[str, Tensor], when: str = "") -> None:
        got, gradients = self.call_once(example, tensors), {}
        if self.sources:
            tape = self.recorded(self.staged(example))
            found = tape.gradients(self.upstream(tape, example)) if tape.tracked else ()
            pairs = zip(self.sources, found, strict=False)
            gradients = {n: self._adapter.to_numpy(g) for n, g in pairs if g is not None}
        agree(self._ranks, partial(self._compare, example, got, gradients, when))
        self._count += 1

    def _compare(self, example: Example, got: Arrays, gradients: Arrays, when: str) -> None:
        drawn = [self.drawn(example, rank) for rank in range(self._ranks.size)]
        stacked = {
            slot.name: np.stack(
                [own[slot.name] for own in drawn], dtype=float if slot.floating else None
            )
            for slot in self.arguments.slots
        }
        try:
            with own_numpy():
                self._compare_outputs(got, self._truth(stacked, self._ranks.rank))
                if sum(array.size for array in stacked.values()) <= _MOST_FOR_SLOPES:
                    for name in self.sources:
                        own = gradients.get(name, np.zeros(stacked[name].shape[1:]))
                        self._compare_slopes(example, stacked, name, own)
        except Fault as fault:
            raise failed(fault, example, self._cell.precision, self._seed, when) from None

    def _truth(self, stacked: Arrays, rank: int) -> dict[str, Array]:
        reference: Callable[..., Any] = self._call.reference  # type: ignore[assignment]
        args, kwargs = self.arguments.fill({name: a.copy() for name, a in stacked.items()})
        if "rank" in inspect.signature(reference).parameters:
            kwargs = {**kwargs, "rank": rank}
        leaves = tree.outputs(self._adapter, reference(*args, **kwargs))
        return _named([np.asarray(leaf.value) for leaf in leaves])

    def _compare_outputs(self, got: Arrays, truth: Arrays) -> None:
        if got.keys() != truth.keys():
            raise Fault("it returns other tensors than the reference", f"it has {len(got)}")
        for name, array in truth.items():
            shaped = got[name].shape == array.shape
            if not shaped or (array.dtype.kind != "f" and not np.array_equal(got[name], array)):
                detail = "its values differ" if shaped else f"its shape is not {list(array.shape)}"
                raise Fault(f"{name} is wrong", detail, tensor=name)
            if array.size and array.dtype.kind == "f":
                # A few sums may all cancel, and keep the rounding of terms of the usual size.
                own = tolerance.rms(array)
                usual = self._usual.setdefault(name, own)
                scale = max(own, usual * (array.size < tolerance.FEW_ELEMENTS), 1e-30)
                allowed = tolerance.allowance(self._floor, Errors())
                if fault := first_fault(got, {name: array}, lambda *_: allowed, {name: scale}):  # noqa: B023
                    raise fault
                self._error = max(self._error, tolerance.rms(got[name] - array) / scale)

    @property
    def _slope_tolerance(self) -> float:
        return max(tolerance.LEAST_SLOPE_TOLERANCE, 4 * self._floor)

    def _compare_slopes(self, example: Example, stacked: Arrays, name: str, got: Array) -> None:
        def loss(direction: Array, step: float) -> float:
            moved = stacked[name] + step * direction
            total = 0.0
            for rank in range(self._ranks.size):
                for output, y in self._truth({**stacked, name: moved}, rank).items():
                    if y.dtype.kind == "f":
                        total += tolerance.dot(self._weights(example, output, y.shape, rank), y)
            return total

        rng = finite_differences.direction_generator(example.seed)
        scale = max(tolerance.norm(got), 1e-2)
        for _ in range(_DIRECTIONS):
            direction = np.zeros_like(stacked[name])
            own = direction[self._ranks.rank, ...]
            own += rng.standard_normal(got.shape)
            slope = finite_differences.central_slope(partial(loss, direction), _STEP)
            error = abs(slope - tolerance.dot(got, own)) / max(scale, abs(slope))
            if not error <= self._slope_tolerance:
                detail = f"along a drawn direction it is {beyond(error, self._slope_tolerance)}"
                advice = "The loss is the sum of every rank's, so a gradient has terms from all."
                raise Fault(f"gradient of {name} is wrong", detail, tensor=name, advice=advice)


def _named(leaves: Sequence[Any]) -> dict[str, Any]:
    return {f"output{f' {at}' * (len(leaves) > 1)}": leaf for at, leaf in enumerate(leaves)}
