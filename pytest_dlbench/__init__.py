"""Deep-learning benchmarks as pytest tests: checked for correctness, then timed.

PYTEST_DONT_REWRITE: `dlbench run` has imported this module before pytest starts.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = [
    "CheckFailed",
    "Choice",
    "Derived",
    "Dim",
    "Dlbench",
    "DlbenchError",
    "Input",
    "Offsets",
    "Recipe",
    "Result",
    "check",
]

if TYPE_CHECKING:
    from pytest_dlbench.benchmark.check_only import check
    from pytest_dlbench.errors import CheckFailed, DlbenchError
    from pytest_dlbench.inputs import Choice, Derived, Dim, Input, Offsets
    from pytest_dlbench.optimizers import Recipe
    from pytest_dlbench.plugin.dlbench_fixture import Dlbench
    from pytest_dlbench.results.records import Result
else:
    # pytest imports this package in every suite, so nothing is loaded before it is asked for.
    # Type checkers do not see this part, and so still report a name that is misspelt.
    _MODULES = {
        "CheckFailed": "errors",
        "Choice": "inputs",
        "Derived": "inputs",
        "Dim": "inputs",
        "Dlbench": "plugin.dlbench_fixture",
        "DlbenchError": "errors",
        "Input": "inputs",
        "Offsets": "inputs",
        "Recipe": "optimizers",
        "Result": "results.records",
        "check": "benchmark.check_only",
    }

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
