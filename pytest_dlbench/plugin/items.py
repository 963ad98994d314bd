"""What dlbench knows about a collected test."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from pytest_dlbench.plugin.marker import Marker
    from pytest_dlbench.settings import Cell
    from pytest_dlbench.workers.ranks.layout import RankLayout


@dataclass(frozen=True)
class Obstacle:
    """Why a test cannot run here.

    Attributes:
        fails: Something is broken, and not merely absent, so the test fails instead of skipping.
        is_missing_device: The framework does not see the test's device.
    """

    reason: str
    fails: bool = False
    is_missing_device: bool = False

    def __str__(self) -> str:
        return self.reason


@dataclass(frozen=True)
class Variant:
    """One of the tests that the matrix makes of a test function.

    Attributes:
        obstacle: Why it cannot run, if it cannot.
        model: The name of its `dl_model`, if it has one.
        data: The name of its `dl_data`, if it has one.
    """

    cell: Cell
    marker: Marker
    obstacle: Obstacle | None
    model: str | None = None
    data: str | None = None
    rank_layout: RankLayout | None = None

    def group(self, nodeid: str) -> str:
        """The test's id without the words of its cell."""
        head, _, tail = nodeid.rpartition(self.cell.words)
        return f"{head.removesuffix('-')}{tail}".replace("[-", "[").removesuffix("[]")


VARIANT = pytest.StashKey[Variant]()


def is_benchmark(item: pytest.Item) -> bool:
    """Whether the test has the `dlbench` fixture, or pytest-benchmark's own."""
    if "benchmark" in getattr(item, "fixturenames", ()):
        return True
    code = getattr(getattr(item, "function", None), "__code__", None)
    return bool(code and "getfixturevalue" in code.co_names and "benchmark" in code.co_consts)


def obstacle_of(item: pytest.Item) -> Obstacle | None:
    return item.stash[VARIANT].obstacle if VARIANT in item.stash else None
