"""What a module keeps in plain attributes, such as a table that it makes on first use."""

from typing import Any

import torch

_TORCHS_OWN = frozenset(vars(torch.nn.Module()))
_NUMBERS = (int, float, bool, type(None))


class Attributes:
    """Puts them back, or the check would leave them in float64 and at a drawn size."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._module, self._held = module, _plain(module)
        self._copies = {
            name: value.copy() for name, value in self._held.items() if type(value) in (list, dict)
        }
        self._tensors = _tensors(self._held)

    def restore(self) -> None:
        now = _plain(self._module)
        if list(map(id, _tensors(now))) == list(map(id, self._tensors)):
            return
        # The other attributes go back too, since one may be the length of such a table.
        for name in now:
            del vars(self._module)[name]
        vars(self._module).update(self._held)
        for name, copy in self._copies.items():
            self._held[name].clear()
            if isinstance(copy, list):
                self._held[name].extend(copy)
            else:
                self._held[name].update(copy)


class Numbers:
    """A module's plain numbers. They go back with its buffers, as one may say how full that is."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._attributes = vars(module)
        self._held = {k: value for k, value in _plain(module).items() if type(value) in _NUMBERS}

    def restore(self) -> None:
        for name, value in self._held.items():
            if name in self._attributes and type(self._attributes[name]) in _NUMBERS:
                self._attributes[name] = value


def _plain(module: torch.nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if name not in _TORCHS_OWN}


def _tensors(attributes: dict[str, Any]) -> list[torch.Tensor]:
    found = []
    for value in attributes.values():
        parts = value.values() if type(value) is dict else value
        parts = parts if type(value) in (list, tuple, dict) else [value]
        for part in parts:
            inner = part if type(part) is tuple else [part]  # A cache of keys and values, by layer.
            found += [tensor for tensor in inner if isinstance(tensor, torch.Tensor)]
    return found
