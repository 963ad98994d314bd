"""Decides whether workers are forked, and keeps the servers that they are forked from."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from pytest_dlbench.workers.fork_server import ForkServer, StartsThread
from pytest_dlbench.workers.messages import FrameworkImport, Hello
from pytest_dlbench.workers.preloading import changes_since
from pytest_dlbench.workers.processes import LoneProcess, WorkerCommand, WorkerProcesses

# The names of the frameworks that some workers need. Those workers share a server.
_Frameworks = tuple[str, ...]


class Forker:
    """Forks the workers of one run, for as long as they are what fresh ones would be.

    A forked worker reports the variables with which a fresh one would have imported its frameworks.
    If its server had others, one more server is tried. After that, workers start afresh.

    Attributes:
        obstacle: Why some workers had to start afresh, if any did.
    """

    def __init__(self, folder: Path, environment: Mapping[str, str], timeout: float) -> None:
        self._folder = folder
        self._environment = dict(environment)
        self._timeout = timeout
        self._started: list[ForkServer] = []
        self._early: ForkServer | None = None
        self._servers: dict[_Frameworks, ForkServer] = {}
        self._tried_again: set[_Frameworks] = set()
        self._given_up: set[_Frameworks] = set()
        self.obstacle: str | None = None

    def start_early(self) -> None:
        """Start a server before it is known which frameworks it needs."""
        self._early = self._new_server([])

    def import_early(self, name: str) -> None:
        """This process is about to import a framework, and so will its workers."""
        if self._early and name not in self._early.imports:
            variables = changes_since(self._environment)
            variables.pop("PYTHONHASHSEED", None)
            self._early.preload(FrameworkImport(name, variables))

    def add_variables(self, variables: Mapping[str, str]) -> None:
        """For all later workers. A framework reads them at its import, so servers start anew."""
        if variables.items() <= self._environment.items():
            return
        self._environment |= variables
        if self._early:
            self._early.end()
            self._early = self._new_server(self._early.imports.values())
        for frameworks, server in self._servers.items():
            self._servers[frameworks] = self._new_server(server.imports.values())

    def can_fork(self, command: WorkerCommand) -> bool:
        return command.frameworks is not None and command.frameworks not in self._given_up

    def prepare(self, command: WorkerCommand) -> None:
        """Start to import its frameworks, and do not wait for that."""
        frameworks = _frameworks(command)
        if frameworks in self._servers:
            return
        if self._early and self._early.imports.keys() <= set(frameworks):
            server, self._early = self._early, None
        else:
            server = self._new_server([])
        for name in frameworks:
            if name not in server.imports:
                server.preload(FrameworkImport(name, {}))
        self._servers[frameworks] = server

    def fork(self, command: WorkerCommand) -> WorkerProcesses:
        """A framework that cannot be forked is left for the worker to import."""
        frameworks = _frameworks(command)
        server = self._servers[frameworks]
        try:
            return LoneProcess(command, server.fork)
        except StartsThread as threaded:
            if threaded.name not in server.imports:
                raise
            server.end()
            others = [one for one in server.imports.values() if one.name != threaded.name]
        self._servers[frameworks] = self._new_server(others)
        return self.fork(command)

    def accepts(self, workers: Sequence[tuple[WorkerCommand, Hello]]) -> bool:
        """Whether workers that were forked together may stay. If not, start them again."""
        accepted = True
        for command, hello in workers:
            frameworks = _frameworks(command)
            wanted = {framework.name: framework for framework in hello.framework_imports}
            if hello.fork_obstacle:
                self.give_up(command, hello.fork_obstacle)
            elif wanted == self._servers[frameworks].imports:
                continue
            elif frameworks in self._tried_again:
                self.give_up(command, "they set different variables before they import a framework")
            else:
                self._tried_again.add(frameworks)
                self._servers[frameworks] = self._new_server(wanted.values())
            accepted = False
        return accepted

    def give_up(self, command: WorkerCommand, why: str) -> None:
        """From now on, workers that need the same frameworks start afresh."""
        self._given_up.add(_frameworks(command))
        self.obstacle = self.obstacle or why

    def close(self) -> None:
        """Until now even a server that was replaced has stayed, as its workers end with it."""
        for server in self._started:
            server.end()

    def _new_server(self, imports: Iterable[FrameworkImport]) -> ForkServer:
        server = ForkServer(self._folder, self._environment, self._timeout)
        self._started.append(server)
        for framework in imports:
            server.preload(framework)
        return server


def _frameworks(command: WorkerCommand) -> _Frameworks:
    assert command.frameworks is not None
    return command.frameworks
