"""Finds the modules and parameters that a callable uses, and pairs them with a reference's."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from pytest_dlbench.adapter import Adapter, Array, is_any_module
from pytest_dlbench.checks.arguments import references

# Far enough for a lambda that calls a helper that holds a list of layers.
_DEPTH = 4


def find_modules(
    adapter: Adapter,
    fn: Callable[..., Any],
    constants: Mapping[str, Any],
    in_objects: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Modules and parameters by name: `fn` itself, its arguments, and what it closes over.

    Args:
        constants: Its arguments that are no tensors, by path.
        in_objects: The modules that ordinary objects among its arguments hold, by path.
    """
    found: dict[str, Any] = {}
    # The objects are held so that no other can take the id of one.
    seen = {id(value): value for value in constants.values() if adapter.is_pytree_module(value)}
    level = [("", fn), *constants.items(), *_named_by(fn, in_objects or {}).items()]
    for _ in range(_DEPTH):
        deeper: list[tuple[str, Any]] = []
        for name, value in level:
            if id(value) in seen:
                continue
            seen[id(value)] = value
            if not is_any_module(adapter, value):
                deeper.extend(references.referents_of_code(adapter, name, value))
            elif name in found:
                found[f"{name}#{len(found)}"] = value
            else:
                found[name] = value
        level = deeper
    return found


def _named_by(fn: Callable[..., Any], modules: Mapping[str, Any]) -> Mapping[str, Any]:
    """The modules whose attribute names appear in the code of `fn`, or all if none does.

    One object may hold both the kernel's module and the reference's, and only the code says which.
    """
    names = references.names_in_code(fn)
    named = {path: module for path, module in modules.items() if _last_attribute(path) in names}
    return named or modules


def _last_attribute(path: str) -> str | None:
    attributes: list[str] = re.findall(r"\.(\w+)", path)
    return attributes[-1] if attributes else None


def pair_variables(kernel: Mapping[str, Array], reference: Mapping[str, Array]) -> dict[str, str]:
    """For each of a reference's variables, the kernel's variable that plays the same part.

    Equal values settle it. Failing that, two modules with the same names, or the same shapes in
    the same order, are taken to be one layer that was initialised twice.
    """
    by_value = _pair_by_value(kernel, reference)
    if len(by_value) == len(reference) or len(kernel) != len(reference):
        return by_value
    by_name = {name: name for name in reference}
    by_order = dict(zip(reference, kernel, strict=True))
    for pairs in (by_name, by_order):
        if all(
            ours in kernel and kernel[ours].shape == reference[theirs].shape
            for theirs, ours in pairs.items()
        ):
            return pairs
    return by_value


def _pair_by_value(kernel: Mapping[str, Array], reference: Mapping[str, Array]) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for theirs, array in reference.items():
        unpaired = [ours for ours in kernel if ours not in pairs.values()]
        # Several may be equal, as biases of zero are, so the one of the same name is tried first.
        for ours in sorted(unpaired, key=lambda name: name != theirs):
            if kernel[ours].shape == array.shape and np.array_equal(kernel[ours], array):
                pairs[theirs] = ours
                break
    return pairs
