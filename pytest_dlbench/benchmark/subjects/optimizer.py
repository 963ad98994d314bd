"""An optimizer's step as a benchmark: checked against its rule, then timed."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from itertools import repeat
from typing import Any

from pytest_dlbench.adapter import Adapter
from pytest_dlbench.benchmark import memory_limits, process_state
from pytest_dlbench.benchmark.benchmark import Benchmark, blaming_the_rival
from pytest_dlbench.benchmark.calls.workloads import peak
from pytest_dlbench.checks.examples import Example
from pytest_dlbench.checks.optimizer import Gate, Live, shapes_of
from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.inputs import Dim, Input
from pytest_dlbench.optimizers import Recipe, name_of
from pytest_dlbench.results.records import Identity, Result
from pytest_dlbench.timing import Workload


def _block() -> list[Input]:
    """The weights of one small transformer block."""
    model, inner = Dim("width", 256), Dim("inner", 1024)
    products = [*[(model, model)] * 4, (inner, model), (model, inner)]
    return [Input(*dims[:rank]) for dims in products for rank in (2, 1)]


@dataclass(frozen=True)
class _Timed:
    adapter: Adapter
    device: str
    live: Live

    def workload(self) -> Workload:
        return Workload(self._steps, 1) if self.live.spoils else Workload(self._steps)

    def peak_memory(self) -> int | None:
        live = self.live
        every = (*live.weights, *live.gradients, *live.stepper.state())
        held = sum(self.adapter.describe(tensor).nbytes for tensor in every)
        return peak(self.adapter, self.device, held, self.workload())

    @contextmanager
    def _steps(self, calls: int) -> Iterator[Callable[[], object]]:
        step, gradients = self.live.stepper.step, self.live.gradients
        if self.live.spoils:
            gradients = list(map(self.adapter.refill, gradients, self.live.arrays))

        def run() -> object:
            for _ in repeat(None, calls - 1):
                step(gradients)
            return step(gradients)

        yield run


def run(
    benchmark: Benchmark, recipe: Recipe, inputs: Sequence[Input], rival: Any, check: bool
) -> Result:
    """`rival` is given as the optimizer is, and must follow the same rule."""
    if not all(isinstance(spec, Input) and spec.floating for spec in inputs):
        raise DlbenchError("Give the weights' shapes as Input(...), one for each tensor.")
    adapter, inputs = benchmark.adapter, inputs or _block()
    cell = replace(benchmark.cell, mode=benchmark.cell.mode or adapter.usual_mode)
    sizes = {d.name: d.size for spec in inputs for d in spec.dims if isinstance(d, Dim)}
    shapes, timed = shapes_of(inputs, sizes), Example(sizes, benchmark.seed)
    count = sum(map(math.prod, shapes))
    memory_limits.require_for_optimizer(count, check)
    recipes = [recipe, *([Recipe(rival, reference=recipe.rule)] if rival else [])]
    gates = [Gate(adapter, cell, one, benchmark.seed) for one in recipes]
    blames: Sequence[Any] = (nullcontext, blaming_the_rival)
    benchmark.prepare(rival)
    with process_state.process(adapter, cell, benchmark.settings.threads):
        benchmark.progress("checking the updates")
        if check:
            gates[0].verify(inputs)
        lives = []
        for gate, blame in zip(gates, blames, strict=False):
            with blame():
                lives.append((gate.follow if check else gate.start)(shapes, timed))
        tensors = {f"tensor {at}": f"{cell.dtype}{list(shape)}" for at, shape in enumerate(shapes)}
        words = cell.framework, cell.device, cell.precision, cell.phase
        identity = Identity(*words, tensors, {}, benchmark.size, None, cell.mode, recipe.described)
        checked = gates[0].record() if check else None
        result = Result(identity, benchmark.versions, checked, None, parameters=count)
        if not benchmark.timed:
            return result
        steps = [_Timed(adapter, cell.device, live) for live in lives]
        timing = benchmark.stopwatch.take(
            steps, lives[0].first_call, {"items": count}, name_of(rival)
        )
        for gate, live, blame in zip(gates if check else (), lives, blames, strict=False):
            with blame():
                gate.recheck(live, timed)
        return replace(result, timing=timing)
