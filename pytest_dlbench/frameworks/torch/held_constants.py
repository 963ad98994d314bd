"""Stock layers that, by their definition, treat something made from their weights as a constant.

Their gradient is the derivative only while that stays as it is. DoRA has the norm of its weight,
and spectral norm the vectors of its power iteration. Any other missing gradient is a fault.
"""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import cycle
from typing import Any

import torch
from torch.nn.utils.parametrizations import _SpectralNorm
from torch.nn.utils.spectral_norm import SpectralNorm


class _Constant:
    """One value for each time that a pass uses the layer."""

    def __init__(self) -> None:
        self._recorded: list[Any] = []
        self._replayed: Iterator[Any] | None = None

    def hold(self) -> None:
        self._replayed = cycle(self._recorded) if self._recorded else None

    def __call__(self, compute: Callable[[], Any]) -> Any:
        if self._replayed:
            return next(self._replayed)
        self._recorded.append(compute())
        return self._recorded[-1]


@contextmanager
def held(modules: Iterable[torch.nn.Module], run: Callable[[], object]) -> Iterator[None]:
    """In here such constants stay what they were in `run`. It is called only if there are any."""
    with ExitStack() as stack:
        constants = []
        for module in modules:
            for owner, name, wrap in _methods_with_constants(module):
                constants.append(_Constant())
                vars(owner)[name] = wrap(owner, getattr(owner, name), constants[-1])
                stack.callback(vars(owner).pop, name, None)
        if constants:
            run()
        for constant in constants:
            constant.hold()
        yield


def _methods_with_constants(module: torch.nn.Module) -> Iterator[tuple[Any, str, Any]]:
    dora = getattr(sys.modules.get("peft.tuners.lora.dora"), "DoraLinearLayer", ())
    if isinstance(module, dora):
        yield module, "get_weight_norm", _held_norm
    if isinstance(module, _SpectralNorm):
        yield module, "_power_method", _held_iteration
    for hook in module._forward_pre_hooks.values():
        if isinstance(hook, SpectralNorm):
            yield hook, "compute_weight", _held_iteration_of_hook


def _held_norm(layer: Any, method: Any, constant: _Constant) -> Any:
    return lambda *args, **kwargs: constant(lambda: method(*args, **kwargs).detach())


def _held_iteration(layer: Any, method: Any, constant: _Constant) -> Any:
    return lambda *args: _hold_buffers(constant, lambda: method(*args), layer, ("_u", "_v"))


def _held_iteration_of_hook(hook: Any, method: Any, constant: _Constant) -> Any:
    def compute_weight(module: Any, do_power_iteration: bool) -> Any:
        names = f"{hook.name}_u", f"{hook.name}_v"
        _hold_buffers(constant, lambda: method(module, do_power_iteration), module, names)
        return method(module, False)

    return compute_weight


def _hold_buffers(
    constant: _Constant, update: Callable[[], object], module: Any, names: Iterable[str]
) -> None:
    def updated() -> dict[str, torch.Tensor]:
        update()
        return {name: getattr(module, name).clone() for name in names}

    for name, value in constant(updated).items():
        getattr(module, name).copy_(value)
