"""Tells which framework a user's code belongs to."""

import sys

from pytest_dlbench import frameworks
from pytest_dlbench.adapter import Adapter
from pytest_dlbench.benchmark.calls.call import Call
from pytest_dlbench.checks import find_modules, leaves


def imported_adapters() -> list[Adapter]:
    return [frameworks.load(name) for name in frameworks.names() if name in sys.modules]


def adapter_for(call: Call) -> Adapter:
    """By its modules and tensors, or else its package, or else whichever is imported."""
    loaded = imported_adapters()
    for adapter in loaded:
        arguments = (leaf.value for leaf in leaves(adapter, [call.args, call.kwargs]))
        if find_modules(adapter, call.fn, {}) or any(map(adapter.is_tensor, arguments)):
            return adapter
    for adapter in loaded:
        if (getattr(call.fn, "__module__", None) or "").partition(".")[0] == adapter.name:
            return adapter
    return loaded[0] if loaded else frameworks.load("torch")
