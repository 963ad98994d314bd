"""Works out what a call does, where the test has not said: its items, FLOPs and bytes."""

from dataclasses import replace

from pytest_dlbench.adapter import SupportsFlopCounting, supports
from pytest_dlbench.benchmark.call import Call, flops_of
from pytest_dlbench.benchmark.calls import from_zoo
from pytest_dlbench.checks.arguments import Arguments
from pytest_dlbench.checks.case import Case
from pytest_dlbench.checks.first_call import FirstCalls
from pytest_dlbench.checks.model.passes import Passes
from pytest_dlbench.inputs import Dim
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
        return replace(call, items=call.items or case.arguments.timed_sizes.get("batch"))
    data = case.arguments.slots[0]
    reads_data = data.floating and data.name not in first.timed_sources
    flops = call.flops or flops_of(_products(case), reads_data)
    frozen = (a for name, a in case.initial.items() if name not in case.trainable and a.ndim > 1)
    if isinstance(flops, dict) and not call.flops and any(a.dtype.kind == "f" for a in frozen):
        # How much of the backward pass a frozen weight spares depends on where it is.
        flops = {"forward": flops["forward"]}
    return replace(call, items=call.items or _batch(case.arguments), flops=flops)


def _batch(arguments: Arguments) -> int | None:
    if "batch" in arguments.timed_sizes:
        return arguments.timed_sizes["batch"]
    first = next(iter(arguments.slots[0].dims), None)
    return first.size if isinstance(first, Dim) else None if arguments.dims else first


def _products(case: Case) -> list[int]:
    if not supports(case.adapter, SupportsFlopCounting):
        return []
    passes = Passes(case)
    request, side = passes.request(case.timed, case.cell.phase), passes.as_timed
    given = case.values(case.timed)
    tensors, fn = side.stage(given, case.timed).tensors, side.load(given, request)
    return case.adapter.products(lambda: side.forward(fn, tensors)) or []
