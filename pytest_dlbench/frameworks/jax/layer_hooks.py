"""Calls a hook around each layer of a Flax NNX or Equinox module. Neither library has hooks."""

import inspect
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial, wraps
from typing import Any

from pytest_dlbench.adapter import Part, PartHook
from pytest_dlbench.frameworks.jax.libraries import Library, dotted


@dataclass(frozen=True)
class _Layer:
    """Where a layer is in its model. `parts` are all of that model's, by their paths."""

    path: str
    library: Library
    parts: Mapping[str, Part]


@dataclass
class _RunningLayer:
    """A layer that has been called, and how often it has called each of those that it holds."""

    layer: _Layer
    module: Any
    calls: Counter[str] = field(default_factory=Counter)


class LayerHooks(ExitStack):
    """Until it is closed, the classes of the layers that it follows call `watch`."""

    def __init__(self, watch: PartHook) -> None:
        super().__init__()
        self._watch = watch
        self._patched: set[type] = set()
        # Each object is held, so that no other can take its id.
        self._known: dict[int, tuple[Any, _Layer]] = {}
        self._running: list[_RunningLayer] = []

    def follow(
        self, module: Any, library: Library, parts: Mapping[str, Part], path: str = ""
    ) -> None:
        for name, inner in library.submodules(module).items():
            if callable(inner) and dotted(path, name) in parts:
                self._known[id(inner)] = inner, _Layer(dotted(path, name), library, parts)
                self._patch(type(inner))

    def running(self, part: Part) -> Any:
        """The layer that is being called as this part, if there is one."""
        ours = (one for one in reversed(self._running) if one.layer.parts[one.layer.path] is part)
        return next((one.module for one in ours), None)

    def _patch(self, kind: type) -> None:
        if kind in self._patched:
            return
        self._patched.add(kind)
        method = inspect.getattr_static(kind, "__call__")

        @wraps(kind.__call__)
        def call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            run = method.__get__(module, type(module))
            # It may have come here from a subclass, which has called the hook already.
            layer = self._layer_of(module) if type(module) is kind else None
            if layer is None:
                return run(*args, **kwargs)
            return self._watched(layer, module, run, (args, kwargs))

        if "__call__" in vars(kind):
            self.callback(partial(type.__setattr__, kind, "__call__", method))
        else:
            self.callback(partial(type.__delattr__, kind, "__call__"))
        type.__setattr__(kind, "__call__", call)

    def _layer_of(self, module: Any) -> _Layer | None:
        """A transformation such as `scan` or `remat` runs a copy of a layer.

        That is taken for the caller's first layer of its class among those it has called least.
        """
        if id(module) not in self._known and self._running:
            caller = self._running[-1]
            outer = caller.layer
            paths = [
                dotted(outer.path, name)
                for name, inner in outer.library.submodules(caller.module).items()
                if name and type(inner) is type(module)
            ]
            if paths:
                path = min(paths, key=lambda one: (one.count("."), caller.calls[one]))
                self.follow(module, outer.library, outer.parts, path)
        return self._known[id(module)][1] if id(module) in self._known else None

    def _watched(self, layer: _Layer, module: Any, run: Callable[..., Any], given: Any) -> Any:
        part = layer.parts[layer.path]
        if self._running:
            self._running[-1].calls[layer.path] += 1
        self._running.append(_RunningLayer(layer, module))
        try:
            args, kwargs = self._watch(part, True, given)
            return self._watch(part, False, run(*args, **kwargs))
        finally:
            self._running.pop()
