"""Process-wide state that a check changes, and puts back."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController


@cache
def _thread_pools() -> Any:
    return ThreadpoolController()


@contextmanager
def own_numpy() -> Iterator[None]:
    """NumPy's BLAS threads spin when idle, and would take cores from the framework."""
    with np.errstate(all="ignore"), _thread_pools().limit(limits=1, user_api="blas"):
        yield


@contextmanager
def own_random_state() -> Iterator[None]:
    """The check seeds Python's and NumPy's generators, in case the kernel draws from them."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
