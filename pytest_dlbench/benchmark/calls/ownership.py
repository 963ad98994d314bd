"""Tells which framework a user's code belongs to."""

import sys

from pytest_dlbench import frameworks
from pytest_dlbench.adapter import Adapter
from pytest_dlbench.benchmark.call import Call
from pytest_dlbench.checks.arguments import discovery, tree


def imported() -> list[Adapter]:
    return [frameworks.load(name) for name in frameworks.names() if name in sys.modules]


def owner(call: Call) -> Adapter:
    loaded = imported()
    for adapter in loaded:
        arguments = (leaf.value for leaf in tree.leaves(adapter, [call.args, call.kwargs]))
        if discovery.find_modules(adapter, call.fn, {}) or any(map(adapter.is_tensor, arguments)):
            return adapter
    for adapter in loaded:
        if (getattr(call.fn, "__module__", None) or "").partition(".")[0] == adapter.name:
            return adapter
    return loaded[0] if loaded else frameworks.load("torch")
