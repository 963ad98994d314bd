"""Starts a group of ranks: here, on other hosts, or through mpiexec."""

import os
import shlex
import signal
import socket
import subprocess
import tempfile
import time
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from msgspec.structs import replace

from pytest_dlbench.workers.messages import SETUP_VARIABLE, Channel, RankConnected, WorkerSetup
from pytest_dlbench.workers.process_tree import ProcessTree
from pytest_dlbench.workers.processes import (
    WorkerCommand,
    WorkerDied,
    WorkerProcesses,
    last_output,
    signal_groups,
    wait_for_exit,
)
from pytest_dlbench.workers.ranks.layout import HERE, RankLayout, mpiexec
from pytest_dlbench.workers.ranks.network import PrivateNetwork

_SECONDS_TO_LEAVE = 10.0
# What another host is told of this one's environment.
_PASSED_ON = ("PYTHONPATH", "PYTHONHASHSEED", "NCCL_", "GLOO_", "TF_", "OMP_NUM", "DLBENCH_")
# Open MPI would refuse more ranks than cores, or a container's root.
_MPI_ENVIRONMENT = {
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
}
# The read ends when this process does, however it does.
_RESUME_AFTERWARDS = 'read _; for group; do kill -s CONT -- "-$group"; done'


class RankProcesses(WorkerProcesses):
    """What a group of ranks needs, whichever way its processes are started.

    Only ranks on this host are paused. A signal to another host would take a login for each turn.
    """

    def __init__(self, command: WorkerCommand, layout: RankLayout) -> None:
        self._command = command
        self._layout = layout
        self._tree = ProcessTree()
        self._environment = {**command.environment, **self._tree.environment}
        self._children: list[subprocess.Popen[bytes]] = []
        self._local_groups: set[int] = set()
        self.channels = {}
        self._cleanup = ExitStack()
        # Not under the run's own folder, since a socket's path has to be short.
        self._scratch = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="dl")))
        setup = replace(
            command.setup, ranks=layout.ranks, scratch=str(self._scratch), timeout=command.timeout
        )
        try:
            self._start(self._network_prefix(), setup)
        except OSError as error:
            self.end(patient=False)
            raise WorkerDied(f"its ranks cannot be started: {error}.") from None

    @abstractmethod
    def _start(self, network_prefix: list[str], setup: WorkerSetup) -> None: ...

    def _network_prefix(self) -> list[str]:
        """The words that put a command in the ranks' private network, if they have one."""
        if not self._layout.private:
            return []
        network = PrivateNetwork(self._environment)
        self._cleanup.callback(network.close)
        return network.prefix

    def _log(self, child: int) -> Path:
        return self._scratch / f"output{child}"

    def _spawn(
        self, arguments: Sequence[str], variables: Mapping[str, str], channel: int | None = None
    ) -> None:
        """Start a child in a process group of its own, with `channel` as its input and output."""
        with self._log(len(self._children)).open("wb") as log:
            child = subprocess.Popen(
                arguments,
                cwd=self._command.folder,
                env={**self._environment, **variables},
                stdin=subprocess.DEVNULL if channel is None else channel,
                stdout=log if channel is None else channel,
                stderr=log,
                start_new_session=True,
            )
        self._children.append(child)

    def _resume_if_this_process_dies(self) -> None:
        """A rank ends itself when its channel closes, which a paused one would never notice."""
        guard = subprocess.Popen(
            ["sh", "-c", _RESUME_AFTERWARDS, "sh", *map(str, self._local_groups)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self._cleanup.enter_context(guard)
        self._cleanup.callback(guard.kill)

    def pause(self) -> None:
        signal_groups(self._local_groups, signal.SIGSTOP)

    def resume(self) -> None:
        signal_groups(self._local_groups, signal.SIGCONT)

    def end(self, patient: bool) -> None:
        if patient:
            deadline = time.monotonic() + _SECONDS_TO_LEAVE
            for child in self._children:
                wait_for_exit(child, max(deadline - time.monotonic(), 0))
        for channel in self.channels.values():
            channel.close()  # A rank on another host ends itself on that.
        self.channels = {}
        self._local_groups = set()
        self._tree.kill()
        running = [child.pid for child in self._children if child.returncode is None]
        signal_groups(running, signal.SIGKILL)
        for child in self._children:
            child.wait()
        self._cleanup.close()


class ChildRanks(RankProcesses):
    """Ranks that are each a child of this process, or the command of an ssh that is."""

    def _start(self, network_prefix: list[str], setup: WorkerSetup) -> None:
        for rank, host in enumerate(self._layout.hosts or [HERE[0]] * self._layout.ranks):
            is_local = host in HERE
            variables = {SETUP_VARIABLE: replace(setup, rank=rank, remote=not is_local).encode()}
            if is_local:
                arguments = [*network_prefix, *self._command.arguments]
            else:
                arguments = [*self._command.remote_shell, host, self._remote_line(variables)]
            ours, theirs = socket.socketpair()
            self.channels[rank] = Channel.over_socket(ours)
            with theirs:
                self._spawn(arguments, variables, theirs.fileno())
            if is_local:
                self._local_groups.add(self._children[rank].pid)

    def _remote_line(self, variables: Mapping[str, str]) -> str:
        passed = {k: v for k, v in self._environment.items() if k.startswith(_PASSED_ON)}
        assignments = [f"{name}={value}" for name, value in {**passed, **variables}.items()]
        started = shlex.join(["env", *assignments, *self._command.arguments])
        return f"cd {shlex.quote(str(self._command.folder))} && exec {started}"

    def connect(self, seconds: float) -> None:
        self._resume_if_this_process_dies()

    def exit_status(self, rank: int, seconds: float) -> int | None:
        return wait_for_exit(self._children[rank], seconds)

    def abort(self, rank: int) -> None:
        self._children[rank].send_signal(signal.SIGABRT)
        self._children[rank].send_signal(signal.SIGCONT)  # It may hang because it is stopped.

    def output(self, rank: int) -> str:
        return last_output(self._log(rank))


class MpiRanks(RankProcesses):
    """Ranks that mpiexec starts on this host. They call back on a socket, and say who they are."""

    def _start(self, network_prefix: list[str], setup: WorkerSetup) -> None:
        path = str(self._scratch / "socket")
        self._listener = self._cleanup.enter_context(socket.socket(socket.AF_UNIX))
        self._listener.bind(path)
        self._listener.listen(self._layout.ranks)
        self._listener.settimeout(0.25)
        variables = {SETUP_VARIABLE: replace(setup, socket=path).encode(), **_MPI_ENVIRONMENT}
        if self._layout.private:
            variables["HYDRA_IFACE"] = "lo"
        launcher = [str(mpiexec(self._command.python)), "-n", str(self._layout.ranks)]
        self._spawn([*network_prefix, *launcher, *self._command.arguments], variables)

    def connect(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while len(self.channels) < self._layout.ranks:
            if self._children[0].poll() is not None or time.monotonic() > deadline:
                raise WorkerDied(f"mpiexec did not start its ranks.\n{self.output(0)}")
            with suppress(TimeoutError, EOFError, ProcessLookupError):
                self._accept()
        self._resume_if_this_process_dies()

    def _accept(self) -> None:
        channel = Channel.over_socket(self._listener.accept()[0])
        caller = channel.receive()
        assert isinstance(caller, RankConnected)
        self.channels[caller.rank] = channel
        self._local_groups.add(os.getpgid(caller.pid))

    def exit_status(self, rank: int, seconds: float) -> int | None:
        """Only mpiexec, whose child it is, can know."""
        return None

    def abort(self, rank: int) -> None:
        """mpiexec would end the other ranks, and fill their one log with that."""

    def output(self, rank: int) -> str:
        return last_output(self._log(0))
