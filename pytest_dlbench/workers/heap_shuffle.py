"""Moves a worker's heap about at random.

Where a call's buffers happen to lie can change its time by 10%. The two sides have different paths
and so different heaps, and each would get the same heap in every process: a bias that looks like a
real change however many pairs are taken.
"""

import os
import random
from itertools import compress

_rng = random.Random()
os.register_at_fork(after_in_child=_rng.seed)
_SIZES = [int(2 ** (step / 100)) for step in range(300, 1400)]
_allocated: list[bytes] = []


def shuffle() -> None:
    """Swap a megabyte or so of allocations, of every size up to a few pages, for others."""
    _allocated.clear()
    allocations = list(map(bytes, _rng.choices(_SIZES, k=400)))
    _allocated.extend(compress(allocations, _rng.choices((False, True), k=400)))
