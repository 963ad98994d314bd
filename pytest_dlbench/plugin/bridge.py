"""The only module that knows pytest-benchmark's internals. Its contract is test_bridge.py."""

from collections.abc import Sequence
from datetime import datetime, timezone
from typing import Any

import pytest
import pytest_benchmark


def _session(config: pytest.Config) -> Any:
    return config._benchmarksession  # type: ignore[attr-defined]


def timing_is_off(config: pytest.Config) -> str | None:
    """The reason, if it is."""
    if config.getoption("dl_check_only"):
        return "--dl-check-only"
    if not _session(config).disabled:
        return None
    return (
        "--benchmark-disable"
        if config.getoption("benchmark_disable")
        else "xdist runs tests side by side"
    )


def budget(fixture: Any) -> tuple[float, int]:
    """The time and the least rounds that pytest-benchmark's options and marker ask for."""
    return float(fixture._max_time), int(fixture._min_rounds)


def claim(fixture: Any) -> bool:
    """Mark the fixture as used. False if it already was."""
    unused = not fixture._mode
    fixture._mode = "dlbench(...)"
    return unused


def publish(
    fixture: Any, samples: Sequence[float], calls: int, info: dict[str, Any], group: str
) -> dict[str, Any]:
    """Hand over a passed test's samples, in seconds per call. Returns its entry in the JSON."""
    fixture.group = fixture.group or group
    fixture.extra_info["dlbench"] = info
    entry = fixture._make_stats(calls)
    entry.options["disable_gc"] = entry.options["warmup"] = True
    for seconds in samples:
        entry.update(seconds * calls)
    return dict(entry.as_dict(include_data=True))


def withhold(fixture: Any) -> None:
    """Leave a test out of the JSON, but have the file written, or an earlier run's would stay."""
    fixture.has_error = True
    fixture._make_stats(1)


def header(config: pytest.Config) -> dict[str, Any]:
    """Everything in a pytest-benchmark file but the benchmarks."""
    commit = config.hook.pytest_benchmark_generate_commit_info(config=config)
    config.hook.pytest_benchmark_update_commit_info(config=config, commit_info=commit)
    return {
        "machine_info": _session(config).get_machine_info(),
        "commit_info": commit,
        "datetime": datetime.now(timezone.utc).isoformat(),
        "version": pytest_benchmark.__version__,
    }


def wants_own_table(config: pytest.Config) -> bool:
    """Comparisons and histograms are made from pytest-benchmark's table."""
    return bool(_session(config).compare or _session(config).histogram)
