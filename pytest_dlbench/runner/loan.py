"""Borrows the user's code and the process's state for one case, and hands both back."""

import math
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any

from pytest_dlbench.adapter import Adapter
from pytest_dlbench.checks.arguments import Arguments
from pytest_dlbench.checks.case import Case
from pytest_dlbench.checks.gate import own_random_state
from pytest_dlbench.errors import DlbenchError, OutOfMemory
from pytest_dlbench.report.units import size
from pytest_dlbench.runner.call import Call
from pytest_dlbench.settings import Cell, fraction
from pytest_dlbench.timing import allocator, memory

# Each element of an argument is held as values, tensors and gradients on both sides, with an
# output and an upstream gradient to match, and the truth is in float64.
_CHECK_BYTES_PER_ELEMENT = 96
_UNCHECKED_BYTES_PER_ELEMENT = 16


@contextmanager
def process(adapter: Adapter, cell: Cell, threads: int | None) -> Iterator[None]:
    try:
        with own_random_state(), adapter.configured(cell, threads):
            yield
    except Exception as error:
        if not (isinstance(error, MemoryError) or adapter.classify(error) == "memory"):
            raise
        cause = " ".join(str(error).split())[:200] or type(error).__name__
        raise OutOfMemory(
            f"Ran out of memory on {cell.device} ({cause}).\n"
            "Use smaller sizes. The check needs several times the memory of the timed call."
        ) from None
    finally:
        allocator.trim()


def case(adapter: Adapter, cell: Cell, call: Call, fn: Callable[..., Any]) -> closing[Case]:
    if not callable(fn):
        raise DlbenchError(
            f"dlbench got {type(fn).__name__} where a function or a module belongs. "
            "Write dlbench(fn, x), not dlbench(fn(x))."
        )
    arguments = Arguments(adapter, call.args, call.kwargs, call.inplace)
    _require_room(arguments, call.check)
    made = Case(adapter, cell, fn, arguments)
    made.tolerance = fraction(call.tolerance) if call.tolerance else 0.0
    return closing(made)


def _require_room(arguments: Arguments, checked: bool) -> None:
    """Linux grants what it does not have, and later kills the process without a word."""
    elements = sum(math.prod(slot.shape(arguments.timed_sizes)) for slot in arguments.slots)
    needed = elements * (_CHECK_BYTES_PER_ELEMENT if checked else _UNCHECKED_BYTES_PER_ELEMENT)
    if needed > (available := memory.available()):
        raise OutOfMemory(
            f"Would run out of memory: arguments of {elements:,} elements need about "
            f"{size(needed)} on the host, and {size(available)} is available.\nUse smaller sizes."
        )
