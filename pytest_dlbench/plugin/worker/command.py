"""Starts workers that run pytest as this process was told to."""

import json
import os
import shlex
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

from pytest_dlbench.plugin import options
from pytest_dlbench.settings import physical_cores
from pytest_dlbench.workers.contests import ContenderKind
from pytest_dlbench.workers.process import Worker
from pytest_dlbench.workers.ranks.group import RankGroup
from pytest_dlbench.workers.ranks.layout import RankLayout
from pytest_dlbench.workers.ranks.start import Processes
from pytest_dlbench.workers.revisions.sides import CodeVersion

_PROGRAM = "from pytest_dlbench.plugin.worker import main; main()"
_THREAD_VARIABLES = ("TF_NUM_INTRAOP_THREADS", "PJRT_NPROC")


def worker(
    config: pytest.Config,
    progress: Callable[[str], None],
    threads: int | None,
    given: dict[str, Any],
    side: CodeVersion,
    hash_seed: int,
) -> Worker:
    """`given` overrides the options of the command line."""
    folder, setup, environment = _start(config, threads, given, side, hash_seed)
    return Worker(side, _PROGRAM, folder, setup, environment, options.timeout(config), progress)


def crew(
    config: pytest.Config,
    progress: Callable[[str], None],
    threads: int | None,
    rank_layout: RankLayout,
    side: CodeVersion,
    hash_seed: int,
) -> RankGroup:
    given: dict[str, Any] = {"dl_framework": [rank_layout.framework]}
    timeout = options.rank_timeout(config)
    given |= {"dl_check_only": True} if options.timing_is_off(config) else {}
    folder, setup, environment = _start(config, threads, given, side, hash_seed)
    environment = {k: v for k, v in environment.items() if not k.startswith("PYTEST_XDIST")}
    shell = shlex.split(config.getoption("dl_ssh"))
    setup |= {"timeout": timeout}
    processes = Processes(rank_layout, side, _PROGRAM, folder, setup, environment, shell)
    return RankGroup(processes, rank_layout.ranks, timeout, progress)


def _start(
    config: pytest.Config,
    threads: int | None,
    given: dict[str, Any],
    side: CodeVersion,
    hash_seed: int,
) -> tuple[Path, dict[str, Any], dict[str, str]]:
    """The folder, the setup and the environment."""
    folder = side.moved(config.invocation_params.dir)
    folder.mkdir(parents=True, exist_ok=True)
    arguments = [
        _moved_argument(side, os.fspath(argument)) for argument in config.invocation_params.args
    ]
    arguments.append(f"--rootdir={side.moved(config.rootpath)}")
    if config.pluginmanager.has_plugin("cacheprovider"):
        arguments += ["-o", f"cache_dir={side.scratch / 'cache'}"]
    own: dict[str, Any] = {"dl_seed": options.seed(config)}
    if config.getoption("dl_trace"):  # A side's own folder goes when the run ends.
        own["dl_trace"] = str(options.folder(config, "dl_trace"))
    setup = {
        "arguments": arguments,
        "options": own | given,
        "cwd_on_path": "" in sys.path or str(config.invocation_params.dir) in sys.path,
        "repository": side.repository and str(side.repository),
        "files": side.files and str(side.files),
        "changed": _list_changes(side),
        "is_commit": side.is_commit,
    }
    threads = threads or options.single_thread_count(config)
    environment = {
        "PYTHONHASHSEED": str(hash_seed),
        **config.stash.get(options.ENVIRONMENT, os.environ),
    }
    environment |= dict.fromkeys(_THREAD_VARIABLES if threads else (), str(threads))
    return folder, setup, environment


def _list_changes(side: CodeVersion) -> str | None:
    """In a file, since there may be more of them than an environment variable holds."""
    if side.changed is None:
        return None
    file = side.scratch / "changed.json"
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(side.changed))
    return str(file)


def contender(
    config: pytest.Config,
    progress: Callable[[str], None],
    scratch: Path,
    seat: ContenderKind,
    hash_seed: int,
) -> Worker:
    """Frameworks differ on whether a hyperthread is a core, so all are given one count."""
    threads = seat.threads or options.single_thread_count(config) or physical_cores()
    given = {"dl_framework": [seat.framework]} | ({} if seat.threads else {"dl_threads": [threads]})
    # A cache of its own, or the time to compile would depend on what ran before.
    side = CodeVersion(seat.framework, Path(tempfile.mkdtemp(dir=scratch))).with_own_caches()
    return worker(config, progress, threads, given, side, hash_seed)


def _moved_argument(side: CodeVersion, argument: str) -> str:
    """Relative paths already mean this side's files, since it starts in its own folder."""
    flag, equals, value = (
        argument.partition("=") if argument.startswith("--") else ("", "", argument)
    )
    path, separator, test = value.partition("::")
    if not os.path.isabs(path) or Path(path).is_relative_to(sys.prefix):
        return argument
    return f"{flag}{equals}{side.moved(Path(path))}{separator}{test}"
