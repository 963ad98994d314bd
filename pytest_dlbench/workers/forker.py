"""Decides whether workers are forked, and keeps the servers that they are forked from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from pytest_dlbench.workers.fork_server import ForkServer
from pytest_dlbench.workers.messages import FrameworkImport, Hello
from pytest_dlbench.workers.processes import LoneProcess, WorkerCommand, WorkerProcesses


@dataclass(frozen=True)
class _Preloaded:
    """A server, and what it was told to import."""

    server: ForkServer
    imports: list[FrameworkImport]
    is_second_try: bool


class Forker:
    """Forks the workers of one run, for as long as they are what fresh ones would be.

    A forked worker reports what a fresh one would have imported its frameworks with. If that is
    not what its server did, one more server is tried. After that, workers start afresh.

    Attributes:
        obstacle: Why some workers had to start afresh, if any did.
    """

    def __init__(self, folder: Path, environment: Mapping[str, str], timeout: float) -> None:
        self._new_server = partial(ForkServer, folder, environment, timeout)
        self._spare: ForkServer | None = None
        # These are by the frameworks that the workers need.
        self._servers: dict[tuple[str, ...], _Preloaded] = {}
        self._given_up: set[tuple[str, ...]] = set()
        self._retired: list[ForkServer] = []
        self.obstacle: str | None = None

    def start_early(self) -> None:
        """Import pytest and dlbench now, while it is not yet known which frameworks are needed."""
        self._spare = self._new_server()

    def can_fork(self, command: WorkerCommand) -> bool:
        return command.frameworks is not None and command.frameworks not in self._given_up

    def prepare(self, command: WorkerCommand) -> None:
        """Start to import its frameworks, and do not wait for that."""
        if (frameworks := _frameworks(command)) not in self._servers:
            self._preload(frameworks, [FrameworkImport(name, {}) for name in frameworks])

    def fork(self, command: WorkerCommand) -> WorkerProcesses:
        return LoneProcess(command, self._servers[_frameworks(command)].server.fork)

    def accepts(self, workers: Sequence[tuple[WorkerCommand, Hello]]) -> bool:
        """Whether workers that were forked together may stay. If not, start them again."""
        accepted = True
        first_tries = {key for key, one in self._servers.items() if not one.is_second_try}
        for command, hello in workers:
            frameworks = _frameworks(command)
            if hello.fork_obstacle:
                self.give_up(command, hello.fork_obstacle)
            elif _by_name(hello.framework_imports) == _by_name(self._servers[frameworks].imports):
                continue
            elif frameworks in first_tries:
                first_tries.remove(frameworks)
                self._preload(frameworks, hello.framework_imports)
            else:
                self.give_up(command, "they set different variables before they import a framework")
            accepted = False
        return accepted

    def give_up(self, command: WorkerCommand, why: str) -> None:
        """From now on, workers that need the same frameworks start afresh."""
        self._given_up.add(_frameworks(command))
        self.obstacle = self.obstacle or why

    def close(self) -> None:
        servers = [self._spare, *self._retired, *(one.server for one in self._servers.values())]
        for server in filter(None, servers):
            server.end()

    def _preload(self, frameworks: tuple[str, ...], imports: list[FrameworkImport]) -> None:
        if earlier := self._servers.get(frameworks):
            self._retired.append(earlier.server)  # Workers of its own may still be running.
        server = self._spare or self._new_server()
        self._spare = None
        server.preload(imports)
        self._servers[frameworks] = _Preloaded(server, imports, is_second_try=bool(earlier))


def _frameworks(command: WorkerCommand) -> tuple[str, ...]:
    assert command.frameworks is not None
    return command.frameworks


def _by_name(imports: Sequence[FrameworkImport]) -> dict[str, dict[str, str | None]]:
    return {one.name: one.variables for one in imports}
