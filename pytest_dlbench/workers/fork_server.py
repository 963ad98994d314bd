"""In the parent: a process that has imported a framework once, and forks workers from itself.

`forking` is the other end, and `forker` decides whether a forked worker is as good as a fresh one.
"""

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from multiprocessing.connection import wait as wait_until_readable
from pathlib import Path

from pytest_dlbench.workers.messages import (
    SETUP_VARIABLE,
    Channel,
    ExitStatus,
    Fork,
    Forked,
    FrameworkImport,
    Message,
    OtherRelease,
    Preload,
    WaitForExit,
    WorkerSetup,
)
from pytest_dlbench.workers.processes import WorkerCommand, WorkerDied

_PROGRAM = "from pytest_dlbench.plugin.worker.plugin import serve_forks; serve_forks()"
# NumPy's idle threads spin for 2^28 cycles, which would take the cores from every new worker. With
# 2^24, or some 5 ms, they still stay awake from one call of a benchmark to the next.
_SHORT_BLAS_SPIN = {"OPENBLAS_THREAD_TIMEOUT": "24"}


class StartsThread(WorkerDied):
    """Importing `name` has left a thread running, so the server cannot fork."""

    def __init__(self, name: str) -> None:
        super().__init__(f"importing {name} starts a thread")
        self.name = name


class ForkServer:
    """Starts to import pytest at once, and each framework when it is told to.

    Attributes:
        imports: Those that it has been told to make, by name.
    """

    def __init__(self, folder: Path, environment: Mapping[str, str], timeout: float) -> None:
        self.imports: dict[str, FrameworkImport] = {}
        self._timeout = timeout
        self._hash_seed = {"PYTHONHASHSEED": environment["PYTHONHASHSEED"]}
        ours, theirs = socket.socketpair()
        self._channel = Channel.over_socket(ours)
        setup = WorkerSetup(
            [], {}, True, None, None, None, False, channel=theirs.fileno(), parent=os.getpid()
        )
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM],
                cwd=folder,
                env={**_SHORT_BLAS_SPIN, **environment, SETUP_VARIABLE: setup.encode()},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )

    def preload(self, framework: FrameworkImport) -> None:
        """This does not wait for the import."""
        self.imports[framework.name] = framework
        with suppress(OSError):  # If it has died, the first fork will say so.
            self._channel.send(Preload(framework))

    def fork(
        self, command: WorkerCommand, setup: WorkerSetup, channel: int, log: Path
    ) -> "ForkedProcess":
        """Raises WorkerDied if this server has died, or cannot fork safely."""
        environment = {**command.environment, **self._hash_seed}
        order = Fork(setup, environment, str(command.folder), str(log))
        forked = self._ask(order, channel)
        assert isinstance(forked, Forked)
        if forked.pid is None:
            raise StartsThread(forked.threaded or "")
        return ForkedProcess(self, forked.pid)

    def exit_status(self, pid: int, seconds: float | None) -> int | None:
        """Only a process's parent can learn how it ended."""
        answer = self._ask(WaitForExit(pid, seconds))
        assert isinstance(answer, ExitStatus)
        return answer.status

    def end(self) -> None:
        """Any worker that it has forked ends with it."""
        self._process.kill()
        self._process.wait()
        self._channel.close()

    def _ask(self, order: Message, descriptor: int | None = None) -> Message:
        try:
            self._channel.send(order)
            if descriptor is not None:
                self._channel.send_descriptor(descriptor)
            if wait_until_readable([self._channel.fileno()], self._timeout):
                return self._channel.receive()
        except (EOFError, OSError, OtherRelease):
            pass
        except BaseException:  # After Ctrl-C, its answer would be taken for that of the next order.
            self.end()
            raise
        self.end()
        raise WorkerDied("the process that imports the framework for them has failed")


class ForkedProcess:
    """A child of a fork server, with as much of `subprocess.Popen` as a worker needs."""

    def __init__(self, server: ForkServer, pid: int) -> None:
        self._server = server
        self.pid = pid
        self.returncode: int | None = None

    def wait(self, timeout: float | None = None) -> int:
        if self.returncode is None:
            try:
                self.returncode = self._server.exit_status(self.pid, timeout)
            except WorkerDied:
                self.returncode = -signal.SIGKILL  # The system does that when its server ends.
        if self.returncode is None:
            raise subprocess.TimeoutExpired("worker", timeout or 0)
        return self.returncode

    def kill(self) -> None:
        if self.returncode is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)
