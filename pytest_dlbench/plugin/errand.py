"""What a worker's parent wants from the test that is running. Absent outside a worker."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from pytest_dlbench.distributed.world import World
    from pytest_dlbench.timing.engine import NextTurn


@dataclass(frozen=True)
class Errand:
    check: bool = True
    race: bool = True
    next_turn: NextTurn | None = None
    turn: float | None = None


ERRAND = pytest.StashKey[Errand]()
# In a process that is one of several ranks.
WORLD: pytest.StashKey[World] = pytest.StashKey()
# Tells whoever keeps the deadline that a long test has not hung.
BEAT = pytest.StashKey[Callable[[str], None]]()
