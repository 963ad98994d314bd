"""In the parent: has a fork server import each framework while this process imports it too."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import pytest

from pytest_dlbench import frameworks
from pytest_dlbench.plugin import options
from pytest_dlbench.workers.forker import Forker


class _ImportNotifier:
    """An import finder that finds nothing."""

    def __init__(self, forker: Forker) -> None:
        self._forker = forker
        self._frameworks = frameworks.names()

    def find_spec(self, name: str, *_: object) -> None:
        # Code that only asks whether it is installed comes here too. That wastes a server at worst.
        if name in self._frameworks:
            self._forker.import_early(name)


def imported_frameworks(config: pytest.Config) -> list[str]:
    """Those that this run has imported. A worker collects as it did, and so imports them too."""
    earlier = config.stash.get(options.EARLIER_MODULES, frozenset())
    return [name for name in frameworks.names() if name in sys.modules and name not in earlier]


@contextmanager
def importing_early(config: pytest.Config, forker: Forker) -> Iterator[None]:
    """Around collection."""
    for name in imported_frameworks(config):
        forker.import_early(name)
    notifier = _ImportNotifier(forker)
    sys.meta_path.insert(0, notifier)
    try:
        yield
    finally:
        sys.meta_path.remove(notifier)
