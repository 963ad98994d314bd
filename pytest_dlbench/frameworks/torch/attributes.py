"""What a module keeps in plain attributes, such as a table that it makes on first use."""

from collections.abc import Iterable
from typing import Any

import torch

_TORCHS_OWN = frozenset(vars(torch.nn.Module()))
_NUMBERS = (int, float, bool, type(None))


class SavedAttributes:
    """A module's plain attributes, to be put back if the tensors among them have changed.

    Otherwise the check would leave those in float64 and at a drawn size.
    """

    def __init__(self, module: torch.nn.Module) -> None:
        self._module = module
        self._saved = _plain_attributes(module)
        self._copies = {
            name: value.copy() for name, value in self._saved.items() if type(value) in (list, dict)
        }
        self._tensors = _tensors_in(self._saved)

    def restore(self) -> None:
        now = _plain_attributes(self._module)
        if list(map(id, _tensors_in(now))) == list(map(id, self._tensors)):
            return
        # The other attributes go back too, since one may be the length of such a table.
        for name in now:
            del vars(self._module)[name]
        vars(self._module).update(self._saved)
        for name, copy in self._copies.items():
            self._saved[name].clear()
            if isinstance(copy, list):
                self._saved[name].extend(copy)
            else:
                self._saved[name].update(copy)


class SavedNumbers:
    """A module's plain numbers. They go back with its buffers, as one may say how full that is."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._attributes = vars(module)
        self._saved = {
            name: value
            for name, value in _plain_attributes(module).items()
            if type(value) in _NUMBERS
        }

    def restore(self) -> None:
        for name, value in self._saved.items():
            if name in self._attributes and _is_number(self._attributes[name]):
                self._attributes[name] = value


def _is_number(value: object) -> bool:
    """A length that is worked out from positions comes as a tensor."""
    return type(value) in _NUMBERS or (isinstance(value, torch.Tensor) and value.ndim == 0)


def _plain_attributes(module: torch.nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if name not in _TORCHS_OWN}


def _tensors_in(attributes: dict[str, Any]) -> list[torch.Tensor]:
    found = []
    for value in attributes.values():
        for item in _items(value):
            # A cache has a tuple of keys and values for each layer.
            parts = item if type(item) is tuple else [item]
            found += [part for part in parts if isinstance(part, torch.Tensor)]
    return found


def _items(value: Any) -> Iterable[Any]:
    """What a plain container holds. Anything else stands for itself."""
    if type(value) is dict:
        return value.values()
    if type(value) is list or type(value) is tuple:
        return value
    return [value]
