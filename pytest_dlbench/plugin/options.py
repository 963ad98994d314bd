"""What the command line asks of this run. `option_definitions.py` declares the options."""

import os
from pathlib import Path

import pytest

from pytest_dlbench.settings import usable_cores

# The fixtures of a cell. Each maps to its field of `Cell`, which also names its option.
AXES = {
    "dl_framework": "framework",
    "dl_device": "device",
    "dl_precision": "precision",
    "dl_phase": "phase",
    "dl_mode": "mode",
}
# TensorFlow and JAX read their thread counts from these, once, when they are first used.
THREAD_VARIABLES = ("TF_NUM_INTRAOP_THREADS", "PJRT_NPROC")
DEFAULT_TIMEOUT = 600.0
DEFAULT_RANK_TIMEOUT = 60.0
# A baseline must not rest on one process, which may have had a bad moment.
_BASELINE_PROCESSES = 3

# The environment before any conftest or test module changed it. Workers start with this one.
ENVIRONMENT = pytest.StashKey[dict[str, str]]()
# The names of the modules that had been imported by then, as by a script that calls pytest.
EARLIER_MODULES = pytest.StashKey[frozenset[str]]()


def given(config: pytest.Config, *names: str) -> list[str]:
    """Those of the options that are on the command line: ["--dl-save"] for "save"."""
    return [f"--dl-{name}" for name in names if config.getoption(f"dl_{name}") not in (None, False)]


def named(config: pytest.Config) -> dict[str, list[str]]:
    """For each axis of a cell, the words that its option names."""
    return {axis: config.getoption(f"dl_{axis}") for axis in AXES.values()}


def names_part_of_matrix(config: pytest.Config) -> bool:
    """Whether an option names a framework, a device, a model or the like."""
    return any(config.getoption(name) for name in (*AXES, "dl_model", "dl_input", "dl_data"))


def is_xdist_worker(config: pytest.Config) -> bool:
    return hasattr(config, "workerinput")


def timing_is_off(config: pytest.Config) -> str | None:
    """The reason, if this run times nothing."""
    from pytest_dlbench.plugin import pytest_benchmark_internals

    if config.getoption("dl_check_only"):
        return "--dl-check-only"
    if not pytest_benchmark_internals.is_disabled(config):
        return None
    if config.getoption("benchmark_disable"):
        return "--benchmark-disable"
    return "xdist runs tests side by side"


def gates(config: pytest.Config) -> bool:
    """Whether this run fails the tests that are slower than a baseline."""
    return bool(given(config, "against", "compare"))


def processes(config: pytest.Config) -> int | None:
    """The fewest worker processes that measure each test, or None if none were asked for."""
    count: int | None = config.getoption("dl_processes")
    if count is None and config.getoption("dl_save") and os.name == "posix":
        return _BASELINE_PROCESSES
    return count


def uses_workers(config: pytest.Config) -> bool:
    """Whether every dlbench test runs in workers. A test's marker can also ask for them."""
    return gates(config) or processes(config) is not None


def needs_code_snapshot(config: pytest.Config) -> bool:
    """Whether workers run a copy of the code, so that an edit during the run changes no number.

    That matters when the numbers stand for one state of the code: in a gate, or as a baseline.
    """
    return gates(config) or bool(config.getoption("dl_save") and uses_workers(config))


def times_plain_benchmarks(config: pytest.Config) -> bool:
    """Whether tests of pytest-benchmark's own fixture go to workers too. A sweep has none."""
    return needs_code_snapshot(config) and not config.getoption("dl_sweep", None)


def timeout(config: pytest.Config) -> float:
    """The seconds that a worker may take over one step."""
    return config.getoption("dl_timeout") or DEFAULT_TIMEOUT


def rank_timeout(config: pytest.Config) -> float:
    """The seconds that a rank may take over one step."""
    return config.getoption("dl_timeout") or DEFAULT_RANK_TIMEOUT


def folder(config: pytest.Config, option: str) -> Path:
    """An option's path, made absolute from where pytest was started."""
    path: Path = config.invocation_params.dir / os.path.expanduser(config.getoption(option))
    return path.resolve()


def storage(config: pytest.Config) -> Path:
    """The folder of run files and baselines."""
    return folder(config, "dl_storage")


def seed(config: pytest.Config) -> int:
    """The check's seed. Without --dl-seed, the first call draws one for the whole run."""
    if config.getoption("dl_seed") is None:
        config.option.dl_seed = int.from_bytes(os.urandom(2), "big")
    return int(config.option.dl_seed)


def single_thread_count(config: pytest.Config) -> int | None:
    """The count that --dl-threads sets for the whole run. Several counts make tests instead."""
    counts: list[int] = config.getoption("dl_threads") or []
    return counts[0] if len(counts) == 1 else None


def offered_threads(config: pytest.Config) -> int:
    """The threads that the environment and the machine give to code that sets no count."""
    asked = config.stash.get(ENVIRONMENT, os.environ).get("OMP_NUM_THREADS", "")
    return int(asked) if asked.isdecimal() else usable_cores()
