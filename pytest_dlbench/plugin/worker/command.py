"""In the parent: the commands that start workers, which run pytest as this process was told to."""

import json
import os
import shlex
import sys
import tempfile
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pytest

from pytest_dlbench.devices.own_processes import PARENT_VARIABLE
from pytest_dlbench.plugin import options
from pytest_dlbench.settings import physical_cores
from pytest_dlbench.workers.contests import ContenderKind
from pytest_dlbench.workers.forker import Forker
from pytest_dlbench.workers.messages import WorkerSetup
from pytest_dlbench.workers.processes import WorkerCommand, new_hash_seed
from pytest_dlbench.workers.ranks.layout import RankLayout
from pytest_dlbench.workers.revisions.sides import CodeVersion

_PROGRAM = "from pytest_dlbench.plugin.worker import main; main()"


@dataclass(frozen=True)
class WorkerKind:
    """What is fixed for the life of a worker. Tests share workers if theirs are equal.

    Attributes:
        threads: TensorFlow fixes its thread count at first use.
        gpu_framework: The only framework that may use the GPU, since some never give it back.
    """

    threads: int | None = None
    rank_layout: RankLayout | None = None
    gpu_framework: str | None = None


def worker_command(
    config: pytest.Config,
    kind: WorkerKind,
    frameworks: Collection[str],
    version: CodeVersion,
    hash_seed: int,
) -> WorkerCommand:
    """For one side of a gate, or for repetition. Its collection imports `frameworks`."""
    overrides: dict[str, Any] = {}
    if options.timing_is_off(config):
        overrides["dl_check_only"] = True
    layout = kind.rank_layout
    if layout is None:
        if kind.gpu_framework:
            overrides["dl_framework"] = [kind.gpu_framework]
            frameworks = [kind.gpu_framework]
        command = _command(config, version, hash_seed, kind.threads, overrides)
        return replace(command, frameworks=tuple(sorted(frameworks)))
    overrides["dl_framework"] = [layout.framework]
    command = _command(config, version, hash_seed, kind.threads, overrides)
    environment = command.environment.items()
    return replace(
        command,
        environment={k: v for k, v in environment if not k.startswith("PYTEST_XDIST")},
        timeout=options.rank_timeout(config),
        rank_layout=layout,
        remote_shell=shlex.split(config.getoption("dl_ssh")),
    )


def contender_command(
    config: pytest.Config, scratch: Path, kind: ContenderKind, hash_seed: int
) -> WorkerCommand:
    """For the contenders of one kind."""
    # Frameworks differ on whether a hyperthread is a core, so all are given one count.
    threads = kind.threads or options.single_thread_count(config) or physical_cores()
    overrides: dict[str, Any] = {"dl_framework": [kind.framework]}
    if not kind.threads:
        overrides["dl_threads"] = [threads]
    # A cache of its own, or the time to compile would depend on what ran before.
    version = CodeVersion(kind.framework, Path(tempfile.mkdtemp(dir=scratch))).with_own_caches()
    command = _command(config, version, hash_seed, threads, overrides)
    return replace(command, frameworks=(kind.framework,))


def new_forker(config: pytest.Config) -> Forker | None:
    """None where all workers start afresh. Other systems' own libraries do not survive a fork."""
    if sys.platform != "linux" or config.getoption("dl_fresh_workers"):
        return None
    environment = _environment(config, new_hash_seed())
    return Forker(config.invocation_params.dir, environment, options.timeout(config))


def _environment(config: pytest.Config, hash_seed: int) -> dict[str, str]:
    started_with = config.stash.get(options.ENVIRONMENT, os.environ)
    return {"PYTHONHASHSEED": str(hash_seed), **started_with, PARENT_VARIABLE: str(os.getpid())}


def _command(
    config: pytest.Config,
    version: CodeVersion,
    hash_seed: int,
    threads: int | None,
    overrides: Mapping[str, Any],
) -> WorkerCommand:
    """A lone worker's command. `overrides` take the place of options on the command line."""
    folder = version.moved(config.invocation_params.dir)
    folder.mkdir(parents=True, exist_ok=True)
    environment = _environment(config, hash_seed)
    if threads := threads or options.single_thread_count(config):
        environment |= dict.fromkeys(options.THREAD_VARIABLES, str(threads))
    return WorkerCommand(
        name=version.name,
        python=version.python,
        program=_PROGRAM,
        folder=folder,
        scratch=version.scratch,
        environment=environment | version.environment,
        setup=_setup(config, version, overrides),
        timeout=options.timeout(config),
    )


def _setup(
    config: pytest.Config, version: CodeVersion, overrides: Mapping[str, Any]
) -> WorkerSetup:
    arguments = [_moved_argument(version, os.fspath(one)) for one in config.invocation_params.args]
    arguments.append(f"--rootdir={version.moved(config.rootpath)}")
    if config.pluginmanager.has_plugin("cacheprovider"):
        arguments += ["-o", f"cache_dir={version.scratch / 'cache'}"]
    parents_options: dict[str, Any] = {"dl_seed": options.seed(config)}
    if config.getoption("dl_trace"):  # A side's own folder goes when the run ends.
        parents_options["dl_trace"] = str(options.folder(config, "dl_trace"))
    return WorkerSetup(
        arguments=arguments,
        options={**parents_options, **overrides},
        cwd_on_path="" in sys.path or str(config.invocation_params.dir) in sys.path,
        repository=str(version.repository) if version.repository else None,
        files=str(version.files) if version.files else None,
        changed=_file_of_changes(version),
        is_commit=version.is_commit,
    )


def _file_of_changes(version: CodeVersion) -> str | None:
    """There may be more changed files than an environment variable can list."""
    if version.changed is None:
        return None
    file = version.scratch / "changed.json"
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(version.changed))
    return str(file)


def _moved_argument(version: CodeVersion, argument: str) -> str:
    """Point an absolute path at this side's files. A relative one already means those."""
    flag = equals = ""
    value = argument
    if argument.startswith("--"):
        flag, equals, value = argument.partition("=")
    path, separator, test = value.partition("::")
    if not os.path.isabs(path) or Path(path).is_relative_to(sys.prefix):
        return argument
    return f"{flag}{equals}{version.moved(Path(path))}{separator}{test}"
