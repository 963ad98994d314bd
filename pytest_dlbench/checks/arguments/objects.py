"""Takes one Python object apart, and puts it or a copy of it together again."""

import enum
import gc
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

# More items than this are a table, such as a vocabulary.
MANY = 1000

# Their objects lead to the rest of the process, and are no part of what a call computes.
_SERVICES = frozenset(
    {"logging", "unittest", "threading", "multiprocessing", "asyncio", "mock"}
    | {"_pytest", "pluggy", "hypothesis", "pytest_benchmark", "pytest_mock", "pytest_dlbench"}
)
_CODE = (type, types.ModuleType, types.CodeType, enum.Enum)
# The rest of the standard library keeps locks and handles, which a copy must not share.
_OPENED_MODULES = frozenset({"types", "collections", "argparse", "abc"})
_BUILT_ON: tuple[type, ...] = (
    object,
    types.SimpleNamespace,
    dict,
    OrderedDict,
    defaultdict,
    list,
    deque,
)
_MOST_REFERENCES = 2000

T = TypeVar("T")


def _by_class(function: Callable[[Any], T]) -> Callable[[Any], T]:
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

    def holding(self, values: Sequence[Any]) -> "Contents":
        """The same places with other values."""
        count = len(self.items)
        attributes = dict(zip(self.attributes, values[count:], strict=True))
        return Contents(self.keys, list(values[:count]), attributes)


@_by_class
def _native_base(kind: type) -> type:
    """The class, written in C, that lays out this class's objects."""
    if issubclass(kind, OrderedDict | defaultdict):
        return OrderedDict if issubclass(kind, OrderedDict) else defaultdict
    return next(
        base
        for base in kind.__mro__
        if isinstance(vars(base).get("__new__"), types.BuiltinFunctionType)
    )


@_by_class
def is_left_alone(kind: type) -> bool:
    """Whether its objects are code, or a service such as a logger, and so are never looked into."""
    packages = {str(base.__module__).partition(".")[0] for base in kind.__mro__}
    return issubclass(kind, _CODE) or bool(packages & _SERVICES)


@_by_class
def _can_copy(kind: type) -> bool:
    if is_left_alone(kind):
        return False
    if issubclass(kind, tuple) or kind in _BUILT_ON:
        return True
    package = str(kind.__module__).partition(".")[0]
    is_internal = package in sys.stdlib_module_names and package not in _OPENED_MODULES
    return _native_base(kind) in _BUILT_ON and not is_internal


@_by_class
def _slots(kind: type) -> dict[str, Any]:
    return {
        name: slot
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, slot in vars(base).items()
        if isinstance(slot, types.MemberDescriptorType)
    }


def _dictionary(value: Any) -> dict[str, Any]:
    """Read past `__getattr__`, which may compute things or raise anything."""
    if not type(value).__dictoffset__:
        return {}
    found: dict[str, Any] = object.__getattribute__(value, "__dict__")
    return found


def is_flat(value: object) -> bool:
    """Whether it can neither change nor hold anything that does."""
    return type(value) in ATOMS or (type(value) is tuple and ATOMS.issuperset(map(type, value)))


def is_container(value: object) -> bool:
    """Whether all that it holds is its content, where an ordinary object also keeps notes."""
    kind = type(value)
    return issubclass(kind, list | tuple | deque | Mapping) or is_dataclass(kind)


def contents(value: Any) -> Contents | None:
    """None if it cannot be opened."""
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


def is_cached(value: object, name: object) -> bool:
    """Whether an attribute is a cached property's, which exists only once somebody has read it."""
    descriptor = type(getattr(type(value), str(name), None))
    names = (base.__name__.lower() for base in descriptor.__mro__)
    return hasattr(descriptor, "__get__") and any("cached" in n or "lazy" in n for n in names)


def is_mutable(value: object) -> bool:
    return not issubclass(type(value), tuple | types.MethodType | types.MappingProxyType)


@_by_class
def _without_finalizer(kind: type) -> type:
    """A copy shares its original's files and handles, and must not close them when it dies."""
    namespace = {"__slots__": (), "__del__": lambda self: None, "__module__": kind.__module__}
    return type(kind)(kind.__name__, (kind,), namespace)


def blank(like: Any) -> Any:
    """An empty object of a mutable one's class. No constructor runs, so none validates or draws."""
    kind = type(like)
    base: Any = _native_base(kind)
    made = base.__new__(_without_finalizer(kind) if hasattr(kind, "__del__") else kind)
    if base is deque:
        deque.__init__(made, (), like.maxlen)
    elif base is defaultdict:
        defaultdict.__init__(made, like.default_factory)
    if _dictionary(like) is like:
        object.__setattr__(made, "__dict__", made)
    return made


def overwrite(value: Any, held: Contents) -> None:
    """Make a mutable object hold exactly this, past any `__setattr__` that would object."""
    base: Any = _native_base(type(value))
    slots, dictionary = _slots(type(value)), _dictionary(value)
    dictionary.clear()
    for slot in slots.values():
        with suppress(AttributeError):
            slot.__delete__(value)
    if held.keys is not None:
        base.clear(value)
        for key, item in zip(held.keys, held.items, strict=True):
            base.__setitem__(value, key, item)
    elif base in (list, deque):
        base.clear(value)
        base.extend(value, held.items)
    for name, attribute in held.attributes.items():
        if name in slots:
            slots[name].__set__(value, attribute)
        else:
            dictionary[name] = attribute


def rebuilt(like: Any, held: Contents) -> Any:
    """A new object of the same class, which holds this."""
    kind = type(like)
    if kind is types.MethodType:
        return types.MethodType(*held.attributes.values())
    if kind is types.MappingProxyType:
        return types.MappingProxyType(dict(zip(held.keys or (), held.items, strict=True)))
    if issubclass(kind, tuple):
        base: Any = _native_base(kind)
        made = base.__new__(kind, held.items)
        _dictionary(made).update(held.attributes)
        return made
    made = blank(like)
    overwrite(made, held)
    return made


def is_generator(value: object) -> bool:
    return type(value) in (np.random.Generator, np.random.RandomState, random.Random)


def reseeded(generator: Any) -> Any:
    """A generator of the same kind, seeded from NumPy's, which the check seeds for every side."""
    seed = int(np.random.randint(2**31))
    if isinstance(generator, np.random.Generator):
        return np.random.Generator(type(generator.bit_generator)(seed))
    return type(generator)(seed)


def hides(value: Any, wanted: Callable[[Any], bool], passed_over: Callable[[Any], bool]) -> bool:
    """Whether an object that cannot be opened refers to something `wanted`, near at hand."""
    pending, seen = deque([value]), {id(value)}
    while pending and len(seen) < _MOST_REFERENCES:
        for held in _references(pending.popleft()):
            if type(held) in ATOMS or id(held) in seen or is_left_alone(type(held)):
                continue
            if wanted(held):
                return True
            seen.add(id(held))
            if not passed_over(held):
                pending.append(held)
    return False


def _references(value: Any) -> list[Any]:
    # A function and a frame also refer to their module's globals, which are not theirs.
    if isinstance(value, types.FunctionType):
        return [value.__closure__, value.__defaults__, value.__kwdefaults__]
    if isinstance(value, types.GeneratorType):
        return list(value.gi_frame.f_locals.values()) if value.gi_frame else []
    if isinstance(value, types.FrameType):
        return []
    if isinstance(value, np.ndarray):
        return list(value.flat) if value.dtype == object else []
    return gc.get_referents(value)
