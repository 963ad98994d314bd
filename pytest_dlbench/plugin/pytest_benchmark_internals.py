"""The only module that knows pytest-benchmark's internals. Its contract is test_bridge.py."""

import json
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime, timezone
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import pytest
import pytest_benchmark
from pytest_benchmark.stats import Metadata

from pytest_dlbench.results.records import Measurement

_DESCRIBED = ("name", "fullname", "group", "param", "params", "extra_info")


def _session(config: pytest.Config) -> Any:
    return config._benchmarksession  # type: ignore[attr-defined]


def is_disabled(config: pytest.Config) -> bool:
    """Whether timing is off, by --benchmark-disable or because xdist is in use."""
    return bool(_session(config).disabled)


def budget(fixture: Any) -> tuple[float, int]:
    """The time and the least rounds that pytest-benchmark's options and marker ask for."""
    return float(fixture._max_time), int(fixture._min_rounds)


def claim(fixture: Any) -> bool:
    """Mark the fixture as used. False if it already was."""
    unused = not fixture._mode
    fixture._mode = "dlbench(...)"
    return unused


def intercept(
    fixture: Any,
    exchange: Callable[..., tuple[Sequence[Any], Mapping[str, Any]]],
    sample: Callable[[Callable[[int], float]], Measurement | None],
    timed: Callable[[Sequence[Any], Mapping[str, Any]], None],
) -> None:
    """Follow a test's own use of the fixture.

    Args:
        exchange: Takes the function and its arguments, and returns those to time it on. The test
            gets the result for its own.
        sample: Takes a loop that times so many calls. If it gives no measurement, the fixture
            takes its own. `pedantic` always does, since its test may count on its rounds.
        timed: Is told the arguments afterwards.
    """
    automatic, pedantic = fixture._raw, fixture._raw_pedantic

    def on_call(fn: Any, /, *own_args: Any, **own_kwargs: Any) -> Any:
        args, kwargs = exchange(fn, own_args, own_kwargs)
        runner = fixture._make_runner(fn, args, kwargs)
        if measurement := sample(lambda calls: runner(range(calls))):
            stats = fixture._make_stats(measurement.calls_per_sample).stats
            for seconds in measurement.samples:
                stats.update(seconds)
        else:
            automatic(fn, *args, **kwargs)
        timed(args, kwargs)
        return fn(*own_args, **own_kwargs)

    def on_pedantic(fn: Any, *, args: Any, kwargs: Any, **options: Any) -> Any:
        given = exchange(fn, args, kwargs or {})
        result = pedantic(fn, args=given[0], kwargs=given[1], **options)
        timed(*given)
        return result if given[0] is args else fn(*args, **(kwargs or {}))

    fixture._raw, fixture._raw_pedantic = on_call, on_pedantic


def samples(fixture: Any) -> tuple[list[float], int]:
    """What the fixture has measured, in seconds per call, and the calls in each sample."""
    return list(fixture.stats.stats.data), int(fixture.stats.iterations)


def describe(fixture: Any) -> dict[str, Any]:
    """What its JSON says of a test, as plain data that can leave a worker."""
    options = {"max_time": fixture._max_time, "min_rounds": fixture._min_rounds}
    described = {name: getattr(fixture, name) for name in _DESCRIBED} | {"options": options}
    plain: dict[str, Any] = json.loads(json.dumps(described, default=repr, skipkeys=True))
    return plain


def _add_entry(config: pytest.Config, described: dict[str, Any], calls: int, failed: bool) -> Any:
    # The test may have run in another process, so there is no fixture to ask for an entry.
    source = SimpleNamespace(**described, cprofile_stats=None, has_error=failed)
    options = {
        **described.get("options", {}),
        "disable_gc": True,
        "warmup": True,
        "timer": "dlbench",
    }
    entry = Metadata(source, iterations=calls, options=options)
    _session(config).benchmarks.append(entry)
    return entry


def publish(
    config: pytest.Config, described: dict[str, Any], samples: Sequence[float], calls: int
) -> dict[str, Any]:
    """Hand over a passed test's samples, in seconds per call. Returns its entry in the JSON."""
    entry = _add_entry(config, described, calls, failed=False)
    for seconds in samples:
        entry.stats.update(seconds)
    return dict(entry.as_dict(include_data=True))


def withhold(config: pytest.Config) -> None:
    """Leave a test out of the JSON, but have the file written, or an earlier run's would stay."""
    _add_entry(config, dict.fromkeys(_DESCRIBED), 1, failed=True)


def write_nothing(config: pytest.Config) -> None:
    """For every rank but the first."""
    session = _session(config)
    session.json, session.save, session.autosave = None, None, False


def json_path(config: pytest.Config) -> Path | None:
    """Where --benchmark-json will write. Older releases have opened it already, and give None."""
    given = _session(config).json
    return given if isinstance(given, Path) else None


def on_failed_save(config: pytest.Config, report: Callable[[OSError], None]) -> None:
    """An error in writing its files would end pytest with a traceback, before any summary."""
    session = _session(config)
    save = session.handle_saving

    def guarded() -> None:
        try:
            save()
        except OSError as error:
            report(error)

    session.handle_saving = guarded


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
