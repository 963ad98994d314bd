"""Deep-learning benchmarks as pytest tests: checked for correctness, then timed.

PYTEST_DONT_REWRITE: `dlbench run` has imported this module before pytest starts.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pytest_dlbench.benchmark.check_only import check
    from pytest_dlbench.errors import CheckFailed, DlbenchError
    from pytest_dlbench.inputs import Dim, Input
    from pytest_dlbench.optimizers import Recipe

__all__ = ["CheckFailed", "Dim", "DlbenchError", "Input", "Recipe", "check"]

# pytest imports this package in every suite, so nothing is loaded before it is asked for.
_HOMES = {
    "CheckFailed": "errors",
    "DlbenchError": "errors",
    "Dim": "inputs",
    "Input": "inputs",
    "Recipe": "optimizers",
    "check": "benchmark.check_only",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
