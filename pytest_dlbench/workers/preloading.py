"""Imports frameworks ahead of a worker, and finds out whether it would have got the same itself.

A project may set a variable or change `sys.path` before it imports a framework, and that may be the
very change under test. In a forked worker it would come too late, and silently do nothing. So the
framework is kept out of `sys.modules` until the worker imports it, and that moment is looked at.
"""

import copy
import os
import sys
from collections.abc import Mapping
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

from pytest_dlbench import frameworks
from pytest_dlbench.workers.messages import FrameworkImport


class PreloadedFrameworks(MetaPathFinder, Loader):
    """Made in a fork server. Each worker calls `hide` before it collects, and `finish` after."""

    def __init__(self) -> None:
        self._cores = os.sched_getaffinity(0)
        self._set_by_import: dict[str, dict[str, str | None]] = {}
        self._origins: dict[str, str] = {}
        self._hidden: dict[str, dict[str, ModuleType]] = {}
        self._start: dict[str, str] = {}
        self._obstacle: str | None = None
        self._seen: list[FrameworkImport] = []

    def add(self, framework: FrameworkImport) -> None:
        """Import it with its variables set."""
        replaced = {name: os.environ.get(name) for name in framework.variables}
        _apply(framework.variables)
        variables, modules = dict(os.environ), set(sys.modules)
        import_module(framework.name)
        frameworks.import_built_in_adapter(framework.name)
        self._set_by_import[framework.name] = changes_since(variables)
        self._origins |= _origins(set(sys.modules) - modules)
        _apply(replaced)

    def hide(self) -> None:
        self._start = dict(os.environ)
        self._hidden = {name: {} for name in self._set_by_import}
        for name in list(sys.modules):
            if (package := name.partition(".")[0]) in self._hidden:
                self._hidden[package][name] = sys.modules.pop(name)
        sys.meta_path.insert(0, self)

    def finish(self) -> tuple[list[FrameworkImport], str | None]:
        """How a fresh worker would have imported them, and why no server can do as it would."""
        for name in list(self._hidden):
            self._reveal(name)
        sys.meta_path.remove(self)
        for name, origin in self._origins.items():
            if _is_found_elsewhere(name, origin):
                return self._seen, f"the project has its own {name}"
        return self._seen, self._obstacle

    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        if name not in self._hidden:
            return None
        spec = copy.copy(self._hidden[name][name].__spec__) or ModuleSpec(name, None)
        spec.loader = self
        return spec

    def exec_module(self, module: ModuleType) -> None:
        """An import gives whatever is in `sys.modules` after this, and not `module`."""
        self._reveal(module.__name__)

    def _reveal(self, name: str) -> None:
        sys.modules.update(self._hidden.pop(name))
        self._seen.append(FrameworkImport(name, changes_since(self._start)))
        if os.sched_getaffinity(0) != self._cores:
            self._obstacle = f"the project chooses its cores before it imports {name}"
        # Only now does the worker get what the import sets, and it is no change of the project's.
        set_by_import = self._set_by_import[name]
        _apply(set_by_import)
        self._start |= {key: value for key, value in set_by_import.items() if value is not None}


def changes_since(before: Mapping[str, str]) -> dict[str, str | None]:
    """The variables that have changed, but for pytest's own. One that has been removed is None."""
    names = sorted(name for name in {*before, *os.environ} if not name.startswith("PYTEST_"))
    return {
        name: os.environ.get(name) for name in names if os.environ.get(name) != before.get(name)
    }


def _apply(changes: Mapping[str, str | None]) -> None:
    for name, value in changes.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def _origins(modules: set[str]) -> dict[str, str]:
    """The file of each of them that is a top-level package or module."""
    specs = {
        name: getattr(sys.modules[name], "__spec__", None) for name in modules if "." not in name
    }
    return {
        name: spec.origin
        for name, spec in specs.items()
        if isinstance(spec, ModuleSpec) and spec.name == name and spec.has_location and spec.origin
    }


def _is_found_elsewhere(name: str, origin: str) -> bool:
    try:
        spec = next(filter(None, (finder.find_spec(name, None) for finder in sys.meta_path)), None)
    except ImportError:  # It is the checkout's, and this revision does not have it.
        return True
    return bool(spec and spec.origin and spec.origin != origin)
