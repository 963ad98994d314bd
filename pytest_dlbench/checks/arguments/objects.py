"""Takes one Python object apart, and puts it or a copy of it together again."""

import enum
import random
import sys
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, is_dataclass
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np

# Checked by exact type, which is what makes a vocabulary of 250,000 words quick to pass over.
ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})

# A container with more items than this is data, such as a vocabulary, and slow to go through.
LARGE_CONTAINER = 1000

# Their objects lead to the rest of the process, and are no part of what a call computes.
_SERVICES = frozenset(
    {"logging", "unittest", "threading", "multiprocessing", "asyncio", "mock"}
    | {"_pytest", "pluggy", "hypothesis", "pytest_benchmark", "pytest_mock", "pytest_dlbench"}
)
_CODE = (type, types.ModuleType, types.CodeType, enum.Enum)
# The rest of the standard library keeps locks and handles, which a copy must not share.
_OPENED_MODULES = frozenset({"types", "collections", "argparse", "abc"})
# An object can be copied if its class is, or is built on, one of these.
_COPYABLE_BASES: tuple[type, ...] = (
    object,
    types.SimpleNamespace,
    dict,
    OrderedDict,
    defaultdict,
    list,
    deque,
)

# Python's flag for a class in C that has no constructor, such as `torch.dtype`.
_CANNOT_BE_INSTANTIATED = 1 << 7

T = TypeVar("T")


def _cached_by_class(function: Callable[[Any], T]) -> Callable[[Any], T]:
    """The cache is bounded since it keeps classes alive, and each test may define its own."""
    return lru_cache(maxsize=1024)(function)


@dataclass(frozen=True)
class Contents:
    """What an object holds: its items, under their keys if it has keys, and its attributes."""

    keys: list[Any] | None
    items: list[Any]
    attributes: dict[str, Any]

    @property
    def values(self) -> list[Any]:
        return [*self.items, *self.attributes.values()]

    def with_values(self, values: Sequence[Any]) -> "Contents":
        """The same keys and attribute names, with other values."""
        count = len(self.items)
        attributes = dict(zip(self.attributes, values[count:], strict=True))
        return Contents(self.keys, list(values[:count]), attributes)


@_cached_by_class
def _native_base(kind: type) -> type:
    """The class, written in C, that lays out this class's objects."""
    if issubclass(kind, OrderedDict):
        return OrderedDict
    if issubclass(kind, defaultdict):
        return defaultdict
    return next(
        base
        for base in kind.__mro__
        if isinstance(vars(base).get("__new__"), types.BuiltinFunctionType)
        or base.__flags__ & _CANNOT_BE_INSTANTIATED
    )


@_cached_by_class
def is_left_alone(kind: type) -> bool:
    """Whether its objects are code, or a service such as a logger, and so are never looked into."""
    packages = {str(base.__module__).partition(".")[0] for base in kind.__mro__}
    return issubclass(kind, _CODE) or bool(packages & _SERVICES)


@_cached_by_class
def _can_copy(kind: type) -> bool:
    if is_left_alone(kind):
        return False
    if issubclass(kind, tuple) or kind in _COPYABLE_BASES:
        return True
    package = str(kind.__module__).partition(".")[0]
    is_internal = package in sys.stdlib_module_names and package not in _OPENED_MODULES
    return _native_base(kind) in _COPYABLE_BASES and not is_internal


@_cached_by_class
def _slots(kind: type) -> dict[str, Any]:
    """The descriptor of each attribute that the class or its bases declare in `__slots__`."""
    return {
        name: slot
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, slot in vars(base).items()
        if isinstance(slot, types.MemberDescriptorType)
    }


def _dictionary(value: Any) -> dict[str, Any]:
    """Its `__dict__`, read past `__getattr__`, which may compute things or raise anything."""
    if not type(value).__dictoffset__:
        return {}
    found: dict[str, Any] = object.__getattribute__(value, "__dict__")
    return found


def is_flat(value: object) -> bool:
    """Whether it can neither change nor hold anything that does."""
    return type(value) in ATOMS or (type(value) is tuple and ATOMS.issuperset(map(type, value)))


def is_container(value: object) -> bool:
    """Whether all that it holds is data. An ordinary object also has private attributes."""
    kind = type(value)
    return issubclass(kind, list | tuple | deque | Mapping) or is_dataclass(kind)


def contents(value: Any) -> Contents | None:
    """What it holds now, or None if it cannot be opened."""
    kind = type(value)
    if kind is types.MethodType:
        return Contents(None, [], {"__func__": value.__func__, "__self__": value.__self__})
    if kind is types.MappingProxyType:
        return Contents(list(value), list(value.values()), {})
    if not _can_copy(kind):
        return None
    attributes = dict(_dictionary(value))
    if callable(value) and attributes.keys() & {"__wrapped__", "__name__"}:
        return None  # A decorated function, which keeps what it has compiled in its attributes.
    for name, slot in _slots(kind).items():
        with suppress(AttributeError):  # It has not been assigned.
            attributes[name] = slot.__get__(value)
    base: Any = _native_base(kind)
    if issubclass(kind, dict):
        return Contents(list(base.keys(value)), list(base.values(value)), attributes)
    items = list(base.__iter__(value)) if issubclass(kind, list | tuple | deque) else []
    return Contents(None, items, attributes)


def is_cached_property(value: object, name: object) -> bool:
    """Whether an attribute is a cached property's, which exists only once somebody has read it."""
    descriptor = type(getattr(type(value), str(name), None))
    if not hasattr(descriptor, "__get__"):
        return False
    # Many libraries have a class of their own for this, and only the names are alike.
    class_names = (base.__name__.lower() for base in descriptor.__mro__)
    return any("cached" in class_name or "lazy" in class_name for class_name in class_names)


def is_copied_whole(value: object) -> bool:
    """Whether it can change, and yet has no parts that are objects in their own right."""
    return type(value) in (np.ndarray, set)


def is_mutable(value: object) -> bool:
    return not issubclass(type(value), tuple | types.MethodType | types.MappingProxyType)


@_cached_by_class
def _without_finalizer(kind: type) -> type:
    """A copy shares its original's files and handles, and must not close them when it dies."""
    namespace = {"__slots__": (), "__del__": lambda self: None, "__module__": kind.__module__}
    return type(kind)(kind.__name__, (kind,), namespace)


def empty_like(like: Any) -> Any:
    """An empty object of a mutable one's class. No constructor runs, so none validates or draws."""
    kind = type(like)
    base: Any = _native_base(kind)
    made = base.__new__(_without_finalizer(kind) if hasattr(kind, "__del__") else kind)
    if base is deque:
        deque.__init__(made, (), like.maxlen)
    elif base is defaultdict:
        defaultdict.__init__(made, like.default_factory)
    if _dictionary(like) is like:  # A dict that serves its items as attributes.
        object.__setattr__(made, "__dict__", made)
    return made


def overwrite(value: Any, new: Contents) -> None:
    """Make a mutable object hold exactly this, past any `__setattr__` that would object."""
    base: Any = _native_base(type(value))
    slots = _slots(type(value))
    dictionary = _dictionary(value)
    dictionary.clear()
    for slot in slots.values():
        with suppress(AttributeError):
            slot.__delete__(value)
    if new.keys is not None:
        base.clear(value)
        for key, item in zip(new.keys, new.items, strict=True):
            base.__setitem__(value, key, item)
    elif base in (list, deque):
        base.clear(value)
        base.extend(value, new.items)
    for name, attribute in new.attributes.items():
        if name in slots:
            slots[name].__set__(value, attribute)
        else:
            dictionary[name] = attribute


def rebuilt(like: Any, new: Contents) -> Any:
    """A new object of the same class, which holds this."""
    kind = type(like)
    if kind is types.MethodType:
        return types.MethodType(*new.attributes.values())
    if kind is types.MappingProxyType:
        return types.MappingProxyType(dict(zip(new.keys or (), new.items, strict=True)))
    if issubclass(kind, tuple):
        base: Any = _native_base(kind)
        made = base.__new__(kind, new.items)
        _dictionary(made).update(new.attributes)
        return made
    made = empty_like(like)
    overwrite(made, new)
    return made


def is_random_generator(value: object) -> bool:
    return type(value) in (np.random.Generator, np.random.RandomState, random.Random)


def reseeded(generator: Any) -> Any:
    """A generator of the same kind, seeded from NumPy's, which the check seeds for each call."""
    seed = int(np.random.randint(2**31))
    if isinstance(generator, np.random.Generator):
        return np.random.Generator(type(generator.bit_generator)(seed))
    return type(generator)(seed)
