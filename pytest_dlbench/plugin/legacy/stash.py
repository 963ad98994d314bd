"""What a sweep's modules share through pytest's stashes."""

from dataclasses import dataclass

import pytest

from pytest_dlbench.legacy.rows import Row


@dataclass(frozen=True)
class SweepSettings:
    """What `dlbench sweep` was told. It arrives as JSON, in a hidden option.

    Attributes:
        data: Data sets, as NAME or NAME=PATH.
        folders: Where to look for a tool's script.
        scripts: The scripts that were named, by tool. One can also replace a framework of ours.
    """

    logs: str
    summary: str
    data: list[str]
    folders: list[str]
    scripts: dict[str, str]
    python: str
    time_limit: float
    resume: bool
    dry_run: bool


@dataclass(frozen=True)
class RowRefusal:
    """Why a row cannot run. `status` is for the summary's column of that name."""

    status: str
    reason: str


@dataclass(frozen=True)
class RowInfo:
    """What is known of a row's test before it runs.

    Attributes:
        data: The name of its data set. An external tool brings its own, and has none.
        source: The path of its data, or of its tool.
    """

    row: Row
    data: str | None = None
    source: str = ""
    refusal: RowRefusal | None = None

    @property
    def runs_tool(self) -> bool:
        return self.data is None and self.refusal is None


SWEEP_SETTINGS = pytest.StashKey[SweepSettings]()
ROW_INFO = pytest.StashKey[RowInfo]()
