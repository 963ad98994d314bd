"""The file of `--dl-markdown`, to which a gate's verdicts and a run's tables are appended."""

import platform
from collections.abc import Mapping, Sequence
from importlib.metadata import version

import pytest

from pytest_dlbench.report import labels
from pytest_dlbench.report.tables import markdown
from pytest_dlbench.report.tables.pivots import TimedTest
from pytest_dlbench.results import disk
from pytest_dlbench.results.records import Source

# A gate leaves its part here, before the recorder writes the file.
VERDICTS = pytest.StashKey[str]()


def append(
    config: pytest.Config,
    tests: Sequence[TimedTest],
    left_out: Mapping[str, str],
    closing: Sequence[str],
    source: Source,
) -> None:
    """Raises a `DlbenchError` if it cannot be written."""
    commit = None
    if source.commit:
        commit = f"commit {source.commit[:10]}{' with changes' if source.dirty else ''}"
    python, own = f"Python {platform.python_version()}", f"dlbench {version('pytest-dlbench')}"
    tables = markdown.document(tests, left_out, labels.joined(", ", python, own, commit), closing)
    path = config.invocation_params.dir / config.getoption("dl_markdown")
    with disk.writing(path, "--dl-markdown"), path.open("a", encoding="utf-8") as file:
        file.write(labels.joined("\n", config.stash.get(VERDICTS, None), tables))
