"""Switches TF32 off in Triton, whose `tl.dot` uses it for fp32 unless it is told otherwise."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import Any

_VARIABLE = "TRITON_F32_DEFAULT"


@contextmanager
def without_tf32() -> Iterator[None]:
    """A value of the user's own stands, such as "tf32x3"."""
    if _VARIABLE in os.environ or not find_spec("triton"):
        yield
        return
    runtime = import_module("triton.runtime")
    os.environ[_VARIABLE] = "ieee"
    try:
        # The variable is in the key of Triton's cache on disk, but not of those in memory.
        with (
            _other_cache(runtime.JITFunction, "device_caches", _no_kernels),
            _other_cache(runtime.Autotuner, "cache", lambda _: {}),
        ):
            yield
    finally:
        del os.environ[_VARIABLE]


def _no_kernels(function: Any) -> Any:
    return defaultdict(function.create_binder)


@contextmanager
def _other_cache(owner: type, name: str, make: Callable[[Any], Any]) -> Iterator[None]:
    """In here, that attribute of every instance is a second cache, which is kept for next time."""
    second = f"_dlbench_ieee_{name}"

    def read(instance: Any) -> Any:
        if second not in vars(instance):
            vars(instance)[second] = make(instance)
        return vars(instance)[second]

    def write(instance: Any, value: Any) -> None:
        vars(instance).setdefault(name, make(instance))
        vars(instance)[second] = value

    setattr(owner, name, property(read, write))
    try:
        yield
    finally:
        delattr(owner, name)
