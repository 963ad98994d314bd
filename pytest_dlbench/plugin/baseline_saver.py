"""--dl-save: keeps a run as a baseline, unless that would weaken the gates that use it."""

from collections.abc import Collection
from pathlib import Path

import pytest

from pytest_dlbench.plugin import inventory, options
from pytest_dlbench.results import baselines, disk
from pytest_dlbench.results.records import Source


class BaselineSaver:
    """Saves the run's file under a name.

    Attributes:
        message: What came of it, for the summary.
    """

    def __init__(self, config: pytest.Config, name: str) -> None:
        self._name = name
        self._storage = options.storage(config)
        self._inventory = inventory.Inventory(config)
        config.pluginmanager.register(self._inventory)
        self.message: str | None = None

    def save(
        self,
        run_file: Path | None,
        timed: Collection[str],
        source: Source,
        *,
        run_passed: bool,
        write_failed: bool,
    ) -> bool:
        """Returns whether it was saved. `timed` has the ids of the tests that have a time."""
        self.message = self._refusal(timed, run_passed, write_failed)
        if self.message:
            return False
        assert run_file is not None  # Something was timed.
        try:
            baselines.save(run_file, self._storage, self._name)
        except OSError as error:
            self.message = f"Baseline {self._name} was not saved: {disk.cause(error)}."
            return False
        self.message = f"Saved as baseline {self._name}."
        if source.commit is None or source.dirty:
            self.message += (
                " The code is not committed, so it cannot be run again, and only large "
                "slowdowns will show against it."
            )
        return True

    def _refusal(self, timed: Collection[str], run_passed: bool, write_failed: bool) -> str | None:
        name = self._name
        if write_failed:
            return f"Baseline {name} was not saved either."
        if not run_passed:
            return (
                f"Baseline {name} was not saved, because this run did not pass. To accept a "
                "slowdown, use --dl-save without a comparison."
            )
        if not timed:
            return f"Baseline {name} was not saved, because nothing was timed."
        if left_out := self._inventory.left_out(name, timed):
            return (
                f"Baseline {name} was not replaced, because it has tests that this run did not "
                f"time, such as {left_out[0]}. Run them all, or use another name. To drop them, "
                f"delete {baselines.path(self._storage, name)} first."
            )
        return None
