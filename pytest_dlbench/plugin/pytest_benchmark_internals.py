"""The only module that uses pytest-benchmark's private names.

`fixture` is always its `benchmark` fixture. test_pytest_benchmark_internals.py holds the contract.
"""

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

# The fixture's attributes that go into a test's entry in the JSON.
_DESCRIBED = ("name", "fullname", "group", "param", "params", "extra_info")


def _session(config: pytest.Config) -> Any:
    return config._benchmarksession  # type: ignore[attr-defined]


def is_disabled(config: pytest.Config) -> bool:
    """Whether timing is off, by --benchmark-disable or because xdist is in use."""
    return bool(_session(config).disabled)


def budget(fixture: Any) -> tuple[float, int]:
    """The seconds and the fewest rounds that pytest-benchmark's options and marker ask for."""
    return float(fixture._max_time), int(fixture._min_rounds)


def claim(fixture: Any) -> bool:
    """Mark the fixture as used, and return whether it was still free."""
    unused = not fixture._mode
    fixture._mode = "dlbench(...)"
    return unused


def intercept(
    fixture: Any,
    exchange: Callable[..., tuple[Sequence[Any], Mapping[str, Any]]],
    sample: Callable[[Callable[[int], float]], Measurement | None],
    timed: Callable[[Sequence[Any], Mapping[str, Any]], None],
) -> None:
    """Step in when a test calls `benchmark(...)` or `benchmark.pedantic(...)` itself.

    Args:
        exchange: Takes the function and its arguments, and returns the arguments to time it on.
            The test still gets the function's result for its own arguments.
        sample: Takes a loop that times a given number of calls, and returns a measurement. If it
            returns None, the fixture measures as usual. `pedantic` always does, since its test may
            count on its rounds.
        timed: Is called afterwards, with the arguments that were timed.
    """
    original_call = fixture._raw
    original_pedantic = fixture._raw_pedantic

    def on_call(fn: Any, /, *own_args: Any, **own_kwargs: Any) -> Any:
        args, kwargs = exchange(fn, own_args, own_kwargs)
        runner = fixture._make_runner(fn, args, kwargs)
        if measurement := sample(lambda calls: runner(range(calls))):
            stats = fixture._make_stats(measurement.calls_per_sample).stats
            for seconds in measurement.samples:
                stats.update(seconds)
        else:
            original_call(fn, *args, **kwargs)
        timed(args, kwargs)
        return fn(*own_args, **own_kwargs)

    def on_pedantic(fn: Any, *, args: Any, kwargs: Any, **options: Any) -> Any:
        own_kwargs = kwargs or {}
        timed_args, timed_kwargs = exchange(fn, args, own_kwargs)
        result = original_pedantic(fn, args=timed_args, kwargs=timed_kwargs, **options)
        timed(timed_args, timed_kwargs)
        return result if timed_args is args else fn(*args, **own_kwargs)

    fixture._raw = on_call
    fixture._raw_pedantic = on_pedantic


def samples(fixture: Any) -> tuple[list[float], int]:
    """What the fixture has measured, in seconds per call, and the calls in each sample."""
    return list(fixture.stats.stats.data), int(fixture.stats.iterations)


def describe(fixture: Any) -> dict[str, Any]:
    """What pytest-benchmark's JSON says of a test, as plain data that can leave a worker."""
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
    """Cancel --benchmark-json, --benchmark-save and --benchmark-autosave in this process."""
    session = _session(config)
    session.json = None
    session.save = None
    session.autosave = False


def json_path(config: pytest.Config) -> Path | None:
    """Where --benchmark-json will write. Older releases have opened it already, and give None."""
    given = _session(config).json
    return given if isinstance(given, Path) else None


def on_failed_save(config: pytest.Config, report: Callable[[OSError], None]) -> None:
    """Catch an error in writing its files, which would end pytest before any summary."""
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
    """Whether --benchmark-compare or --benchmark-histogram needs our results in its table."""
    return bool(_session(config).compare or _session(config).histogram)
