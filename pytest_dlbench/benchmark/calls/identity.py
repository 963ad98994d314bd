"""What makes two calls the same benchmark."""

from collections.abc import Hashable
from typing import Any

from pytest_dlbench.benchmark.call import Call
from pytest_dlbench.benchmark.models import Model
from pytest_dlbench.checks.case import Case
from pytest_dlbench.checks.first_call import FirstCalls
from pytest_dlbench.optimizers import Recipe
from pytest_dlbench.results.records import Identity
from pytest_dlbench.zoo import Layer


def of(asked: Call, call: Call, case: Case, first: FirstCalls, size: str | None) -> Identity:
    """`asked` is the call as the test wrote it, and `call` as it was built."""
    cell = case.cell
    inputs = {
        slot.name: f"{slot.dtype or cell.dtype}{list(slot.shape(case.timed.sizes))}"
        + (f" strides {list(slot.strides)}" if slot.strides else "")
        + (f" {slot.layout}" if slot.layout != "contiguous" else "")
        for slot in case.arguments.slots
    }
    outputs = {name: f"{info.dtype}{list(info.shape)}" for name, info in first.infos.items()}
    layer = type(asked.fn).__name__ if isinstance(asked.fn, Layer) else None
    model = asked.fn.name if isinstance(asked.fn, Model) else layer
    words = cell.framework, cell.device, cell.precision, cell.phase
    recipe = (call.recipe or Recipe()).described if cell.phase == "train" else None
    return Identity(*words, inputs, outputs, size, model, cell.mode, recipe)


def fingerprint(call: Call, case: Case) -> Hashable:
    """Phases share a check only if the test made the same call in each."""

    def code(fn: Any) -> object:
        return getattr(fn, "__code__", None) or getattr(fn, "__qualname__", None) or type(fn)

    slots = tuple((slot.name, slot.dims, slot.dtype, slot.spec) for slot in case.arguments.slots)
    variables = tuple((name, array.shape) for name, array in case.initial.items())
    simple = tuple(c for c in case.arguments.constants.values() if isinstance(c, int | float | str))
    return code(call.fn), code(call.reference), slots, variables, simple, call.check, call.order
