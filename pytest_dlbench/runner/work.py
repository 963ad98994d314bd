"""Works out what a call does, where the test has not said: its items, FLOPs and bytes."""

from dataclasses import replace

from pytest_dlbench.checks.case import Case
from pytest_dlbench.checks.first_call import FirstCalls
from pytest_dlbench.checks.model.passes import Passes
from pytest_dlbench.runner import from_zoo
from pytest_dlbench.runner.call import Call, flops_of
from pytest_dlbench.zoo import Layer


def completed(call: Call, described: Call, case: Case, first: FirstCalls, is_model: bool) -> Call:
    """`described` is the call before a layer of the zoo was built."""
    if isinstance(described.fn, Layer):
        if is_model or call.bytes:
            return call
        outputs = sum(info.nbytes for info in first.infos.values())
        element = 4 if case.cell.dtype == "fp32" else 2
        return replace(call, bytes=from_zoo.least_traffic(described, element, outputs))
    if not (is_model and case.arguments.slots):
        return call
    data = case.arguments.slots[0]
    batch = next(iter(data.shape(case.timed.sizes)), None)
    flops = call.flops or flops_of(
        _products(case), data.floating and data.name not in first.timed_sources
    )
    return replace(call, items=call.items or batch, flops=flops)


def _products(case: Case) -> list[int]:
    passes = Passes(case)
    request, side = passes.request(case.timed, case.cell.phase), passes.narrow
    given = case.values(case.timed)
    tensors, fn = side.stage(given, case.timed).tensors, side.load(given, request)
    return case.adapter.products(lambda: side.forward(fn, tensors)) or []
