"""The forward or backward pass of a deep network."""

import gc
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from pytest_dlbench.adapter import Adapter, SupportsFlopCounting, supports
from pytest_dlbench.benchmark.calls.call import Amount, flops_by_phase
from pytest_dlbench.benchmark.subject import Work
from pytest_dlbench.benchmark.subjects.function import CheckedFunction
from pytest_dlbench.checks import Passes
from pytest_dlbench.dims import Dim, DimExpression
from pytest_dlbench.host_memory import trim_heap
from pytest_dlbench.zoo import Layer

_last_model: dict[Adapter, str] = {}


class CheckedModel(CheckedFunction):
    """A model whose outputs and gradients are right. Its work is counted, and its cache is warm."""

    usual_cache = "warm"

    @property
    def reference_for_rivals(self) -> Callable[..., Any]:
        """A model's rival has weights of its own, and only the model itself can be given them."""
        return self.opened.loaded.reference or self.call.fn

    def work(self) -> Work:
        call = self.call
        if not isinstance(self.opened.loaded.fn, Layer) and self.case.arguments.slots:
            call = replace(
                call, items=call.items or self._batch(), flops=call.flops or self._counted_flops()
            )
        return call.work(self.settings.cell.phase)

    def _batch(self) -> int | None:
        """The Dim called "batch", or else the first axis of the first argument."""
        arguments = self.case.arguments
        if "batch" in arguments.timed_sizes:
            return arguments.timed_sizes["batch"]
        first_axis = next(iter(arguments.slots[0].dims), None)
        if isinstance(first_axis, Dim | DimExpression):
            return first_axis.size
        # Where other axes have names and this one has none, it is hardly a batch.
        return None if arguments.dims else first_axis

    def _counted_flops(self) -> Amount:
        case = self.case
        data = case.arguments.slots[0]
        first_reads_data = data.floating and data.name not in self.checker.first.timed_sources
        flops = flops_by_phase(self._products(), first_reads_data)
        has_frozen_weights = any(
            name not in case.trainable and array.ndim > 1 and array.dtype.kind == "f"
            for name, array in case.initial.items()
        )
        if flops and (has_frozen_weights or case.packed):
            # How much of the backward pass a frozen weight spares depends on where it is.
            return {"forward": flops["forward"]}
        return flops

    def _products(self) -> list[int]:
        case = self.case
        if not (self.settings.is_first_process and supports(case.adapter, SupportsFlopCounting)):
            return []
        passes = Passes(case)
        model = passes.as_timed
        given = case.values(case.timed)
        tensors = model.stage(given, case.timed).tensors
        fn = model.load(given, passes.request(case.timed, case.cell.phase))
        return case.adapter.products(lambda: model.forward(fn, tensors)) or []


def release_other_models(adapter: Adapter, name: str) -> None:
    """Let go of what earlier models left. This one's compiled layers serve its other phases."""
    for other, last_name in list(_last_model.items()):
        if last_name != name:
            other.release()
            del _last_model[other]
    _last_model[adapter] = name
    gc.collect()
    trim_heap()
