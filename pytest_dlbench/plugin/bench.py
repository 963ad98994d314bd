"""The object that the `dlbench` fixture gives to a test."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import pytest

from pytest_dlbench.benchmark.benchmark import Benchmark
from pytest_dlbench.benchmark.call import Call
from pytest_dlbench.benchmark.models import Model
from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.inputs import Input
from pytest_dlbench.optimizers import Recipe, Update
from pytest_dlbench.plugin.measurer import Measurer
from pytest_dlbench.plugin.worker import todays_inputs
from pytest_dlbench.results.records import Result
from pytest_dlbench.samplers import Sampler, shuffled
from pytest_dlbench.schemes import Scheme

if TYPE_CHECKING:
    from pytest_dlbench.benchmark.ranks.world import Ranks
    from pytest_dlbench.datasets import Data


class Bench:
    def __init__(
        self,
        request: pytest.FixtureRequest,
        benchmark: Any,
        threads: int | None,
        ranks: "Ranks | None",
    ) -> None:
        threads = threads or (ranks.world.threads if ranks else None)
        self._measurer, self._ranks = Measurer(request, benchmark, threads), ranks
        self._item, self._task = request.node, self._measurer.task

    def __call__(self, fn: Any, /, *args: Any, **keywords: Any) -> Result:
        """Check `fn(*args)`, then time it. `runner.call.Call` describes the keywords."""
        __tracebackhide__ = True

        def call(benchmark: Benchmark) -> Call:
            asked = self._asked(Call.of(fn, args, keywords))
            given = todays_inputs.exchange(self._item, benchmark.adapter, fn, args, asked.kwargs)
            return replace(asked, args=given[0], kwargs=given[1])

        if ranks := self._ranks:
            from pytest_dlbench.benchmark.subjects import function_on_ranks

            return self._measurer.measure(lambda b: function_on_ranks.run(b, ranks, call(b)))
        own_model = isinstance(fn, Model) and fn.is_users
        return self._measurer.measure(lambda b: b.run(call(b)), own_model)

    def fit(
        self,
        model: Any,
        data: "Data",
        *,
        recipe: Recipe | None = None,
        batch: int | None = None,
        epochs: int = 1,
        epoch_size: int | None = None,
        target: float | None = None,
        seeds: int | None = None,
        sampler: Sampler = shuffled,
        reference: Any = None,
        check: bool = True,
    ) -> Result:
        """Check and time a training step of `model`, then train it on `data` with that step."""
        __tracebackhide__ = True
        from pytest_dlbench.benchmark.training.fit import Fit
        from pytest_dlbench.benchmark.training.plan import Plan

        def run(benchmark: Benchmark) -> Result:
            self._require_train("fit")
            fit = Fit(model, Plan(data, epochs, epoch_size, target, seeds, sampler), batch)
            call = fit.call(recipe=recipe, reference=reference, check=check)
            # The accuracy comes from the forward pass in evaluation mode.
            phases = ["forward", "train"]
            return replace(benchmark, phases=phases, shared=None).run(self._asked(call))

        return self._measurer.measure(run)

    def optimizer(
        self,
        optimizer: Any,
        /,
        *weights: Input,
        reference: Update | None = None,
        rival: Any = None,
        check: bool = True,
    ) -> Result:
        """Check an optimizer against its rule, then time its step on weights of these shapes."""
        __tracebackhide__ = True
        from pytest_dlbench.benchmark.subjects import optimizer as runner

        def run(benchmark: Benchmark) -> Result:
            self._require_train("optimizer")
            recipe = Recipe(optimizer, reference=reference)
            theirs = rival if self._task.is_first_process else None
            return runner.run(benchmark, recipe, weights, theirs, check)

        return self._measurer.measure(run)

    def transfer(self, direction: str, size: int, /) -> Result:
        """Check and time a copy of so many bytes to, from or between devices."""
        __tracebackhide__ = True
        from pytest_dlbench.benchmark.subjects import transfer

        return self._measurer.measure(lambda benchmark: transfer.run(benchmark, direction, size))

    def collective(
        self, name: str, size: int, /, *, algorithm: Any = None, check: bool = True
    ) -> Result:
        """Check a collective against NumPy, then time it on so many bytes."""
        __tracebackhide__ = True
        from pytest_dlbench.benchmark.subjects import collective

        def run(benchmark: Benchmark) -> Result:
            ranks = self._require_ranks("collective")
            return collective.run(benchmark, ranks, name, size, algorithm, check)

        return self._measurer.measure(run)

    def scheme(
        self,
        scheme: Scheme,
        model: Any,
        data: "Data | None" = None,
        *,
        shape: Sequence[int] | None = None,
        recipe: Recipe | None = None,
        batch: int | None = None,
        epochs: int = 1,
        epoch_size: int | None = None,
        target: float | None = None,
        seeds: int | None = None,
        sampler: Sampler = shuffled,
        check: bool = True,
    ) -> Result:
        """Check and time a step under a scheme or a compressor. With `data`, train with it too.

        `shape` is a sample's, for a model that states none and has no data.
        """
        __tracebackhide__ = True
        from pytest_dlbench import datasets
        from pytest_dlbench.benchmark.subjects import scheme as runner
        from pytest_dlbench.benchmark.training.fit import Fit
        from pytest_dlbench.benchmark.training.plan import Plan

        def run(benchmark: Benchmark) -> Result:
            ranks = self._require_ranks("scheme")
            self._require_train("scheme", alone=False)
            given = data or datasets.synthetic(shape=shape)
            plan = Plan(given, epochs, epoch_size, target, seeds, sampler)
            trains = data is not None
            job = runner.Job(scheme, Fit(model, plan, batch), recipe, trains, check)
            return runner.run(benchmark, ranks, job)

        return self._measurer.measure(run)

    def _require_ranks(self, method: str) -> "Ranks":
        if self._ranks is None:
            raise DlbenchError(f"dlbench.{method} needs @pytest.mark.dlbench(ranks=2) on its test.")
        return self._ranks

    def _require_train(self, method: str, alone: bool = True) -> None:
        if alone and self._ranks:
            raise DlbenchError(
                f"dlbench.{method} runs in one process. On ranks, use dlbench.scheme."
            )
        if self._measurer.variant.cell.phase != "train":
            raise DlbenchError(
                f'dlbench.{method} needs @pytest.mark.dlbench(phases="train") on its test.'
            )

    def _asked(self, call: Call) -> Call:
        """What is done once for a test is left out of its other processes."""
        return call if self._task.is_first_process else replace(call, rival=None, train=None)
