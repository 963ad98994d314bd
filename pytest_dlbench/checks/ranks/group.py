"""The ranks as a check sees them, and how they come to one verdict."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Protocol

from pytest_dlbench.errors import CheckFailed, Failure
from pytest_dlbench.results.records import from_json, to_json


class RankGroup(Protocol):
    """This process among the others. `device` is its own."""

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    @property
    def device(self) -> str: ...

    def share(self, value: Any, label: str) -> list[Any]:
        """Every rank's value, as JSON carries it. It waits for them all."""


@contextmanager
def failing_together(ranks: RankGroup) -> Iterator[None]:
    """If a check fails on any rank, it fails on all of them, which keeps them in step."""
    own = None
    try:
        yield
    except CheckFailed as failed:
        own = to_json(failed.failure)
    failures = ranks.share(own, "the verdict")
    wrong = [rank for rank, failure in enumerate(failures) if failure]
    if not wrong:
        return
    if len(wrong) == ranks.size:
        where = "every rank"
    else:
        where = f"rank {', '.join(map(str, wrong))} of {ranks.size}"
    first = from_json(Failure, failures[wrong[0]])
    raise CheckFailed(replace(first, message=f"On {where}: {first.message}"))
