"""Borrows the user's code and the process's state for one case, and hands both back."""

import gc
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any

from pytest_dlbench.adapter import Adapter, is_out_of_memory
from pytest_dlbench.benchmark import memory_limits
from pytest_dlbench.benchmark.call import Call
from pytest_dlbench.checks import nesting
from pytest_dlbench.checks.arguments import Arguments
from pytest_dlbench.checks.case import Case
from pytest_dlbench.checks.process import own_random_state
from pytest_dlbench.errors import DlbenchError, OutOfMemory
from pytest_dlbench.settings import Cell, fraction
from pytest_dlbench.timing import trim_heap

_last_model: dict[Adapter, str] = {}


def clear_for(adapter: Adapter, model: str) -> None:
    """Let go of what earlier models left. This one's compiled layers serve its other phases."""
    for user in [user for user, last in _last_model.items() if last != model]:
        user.release()
        del _last_model[user]
    _last_model[adapter] = model
    gc.collect()
    trim_heap()


@contextmanager
def process(adapter: Adapter, cell: Cell, threads: int | None) -> Iterator[None]:
    try:
        with nesting.off_the_deadline(), own_random_state(), adapter.configured(cell, threads):
            yield
    except Exception as error:
        if not is_out_of_memory(adapter, error):
            raise
        cause = " ".join(str(error).split())[:200] or type(error).__name__
        raise OutOfMemory(
            f"Ran out of memory on {cell.device} ({cause}).\n"
            "Use smaller sizes. The check needs several times the memory of the timed call."
        ) from None
    finally:
        trim_heap()


def case(adapter: Adapter, cell: Cell, call: Call, fn: Callable[..., Any]) -> closing[Case]:
    if not callable(fn):
        raise DlbenchError(
            f"dlbench got {type(fn).__name__} where a function or a module belongs. "
            "Write dlbench(fn, x), not dlbench(fn(x))."
        )
    arguments = Arguments(adapter, call.args, call.kwargs, call.inplace)
    memory_limits.require_for_arguments(arguments, call.check)
    tolerance = fraction(call.tolerance) if call.tolerance else 0.0
    is_rival = fn is call.rival and call.reference is None
    return closing(Case(adapter, cell, fn, arguments, tolerance, is_rival))
