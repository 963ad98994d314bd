"""The processes of one worker: how they are started, signalled and ended.

`WorkerProcesses` is all that the supervisor knows of them.
"""

import os
import random
import signal
import socket
import subprocess
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import msgspec

from pytest_dlbench.workers.messages import SETUP_VARIABLE, Channel, WorkerSetup
from pytest_dlbench.workers.ranks.layout import RankLayout

_SECONDS_TO_LEAVE = 30.0
_NOT_THE_USERS = (
    "/_pytest/",
    "/pluggy/",
    "/threading.py",
    "/multiprocessing/",
    "Extension modules",
)


class WorkerDied(Exception):
    """A worker crashed, hung or could not start. The message ends with its last output."""

    def __init__(self, message: str, out_of_memory: bool = False) -> None:
        super().__init__(message)
        self.out_of_memory = out_of_memory


@dataclass(frozen=True)
class WorkerCommand:
    """Everything that it takes to start a worker.

    Attributes:
        name: What a message calls the code that it runs.
        program: Python source, which finds `setup` in its environment.
        folder: Where it starts.
        scratch: Where it may keep files until the run ends.
        timeout: For how many seconds it may be silent while it has work to do.
        frameworks: Those that may be imported for it before it is forked. With None it is not.
        rank_layout: Its ranks, if it is a group of them.
        remote_shell: The command that runs a rank on another host, such as ssh.
    """

    name: str
    python: str
    program: str
    folder: Path
    scratch: Path
    environment: Mapping[str, str]
    setup: WorkerSetup
    timeout: float
    rank_layout: RankLayout | None = None
    remote_shell: Sequence[str] = ()
    frameworks: tuple[str, ...] | None = None

    @property
    def arguments(self) -> list[str]:
        return [self.python, "-c", self.program]


def new_hash_seed() -> int:
    """It changes the interpreter's speed, so workers that take turns are all given the same."""
    # Not from the global generator, which a test or a plugin may have seeded.
    return random.Random().randrange(1, 2**32)


class WorkerProcesses(ABC):
    """The running processes of one worker, by rank. A lone worker's only process is rank 0."""

    channels: dict[int, Channel]

    @abstractmethod
    def connect(self, seconds: float) -> None:
        """Wait until every process has its channel, or raise WorkerDied."""

    @abstractmethod
    def pause(self) -> None:
        """Stop the processes, with all their threads and children."""

    @abstractmethod
    def resume(self) -> None: ...

    @abstractmethod
    def exit_status(self, rank: int, seconds: float) -> int | None:
        """Wait that long for a process to exit. None if it runs on, or if that cannot be known."""

    @abstractmethod
    def abort(self, rank: int) -> None:
        """Crash a process that hangs, so that faulthandler writes where it was to its output."""

    @abstractmethod
    def output(self, rank: int) -> str:
        """The part of what a process has printed that may say why it died."""

    @abstractmethod
    def end(self, patient: bool) -> None:
        """Kill them, and all that they started. If `patient`, first give them time to exit."""


class Process(Protocol):
    """What is needed of `subprocess.Popen`."""

    pid: int

    @property
    def returncode(self) -> int | None: ...

    def wait(self, timeout: float | None = None) -> int: ...

    def kill(self) -> None: ...


# Takes a worker's command, its setup, its channel's descriptor and the file for its output.
StartProcess = Callable[[WorkerCommand, WorkerSetup, int, Path], Process]


def _start_afresh(command: WorkerCommand, setup: WorkerSetup, channel: int, log: Path) -> Process:
    with log.open("ab") as output:
        return subprocess.Popen(
            command.arguments,
            cwd=command.folder,
            env={**command.environment, SETUP_VARIABLE: setup.encode()},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=[channel],
        )


class LoneProcess(WorkerProcesses):
    """A worker that is one process on this host."""

    def __init__(self, command: WorkerCommand, start: StartProcess = _start_afresh) -> None:
        command.scratch.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(dir=command.scratch))
        self._log = scratch / "output"
        self._log.touch()
        ours, theirs = socket.socketpair()
        setup = msgspec.structs.replace(
            command.setup, channel=theirs.fileno(), parent=os.getpid(), scratch=str(scratch)
        )
        with ours, theirs:
            self._process = start(command, setup, theirs.fileno(), self._log)
            self.channels = {0: Channel.over_socket(ours)}

    def connect(self, seconds: float) -> None:
        """It has inherited its channel."""

    def pause(self) -> None:
        self._signal(signal.SIGSTOP)

    def resume(self) -> None:
        self._signal(signal.SIGCONT)

    def exit_status(self, rank: int, seconds: float) -> int | None:
        return wait_for_exit(self._process, seconds)

    def abort(self, rank: int) -> None:
        self._signal(signal.SIGABRT)

    def output(self, rank: int) -> str:
        return last_output(self._log)

    def end(self, patient: bool) -> None:
        if patient:
            wait_for_exit(self._process, _SECONDS_TO_LEAVE)
        self._signal(signal.SIGKILL)
        self._process.kill()  # In case it has yet to make its process group.
        self._process.wait()
        self.channels[0].close()

    def _signal(self, number: int) -> None:
        signal_groups([self._process.pid], number)


def signal_groups(groups: Iterable[int], number: int) -> None:
    """Send a signal to those of the process groups that still exist."""
    for group in groups:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(group, number)


def wait_for_exit(process: Process, seconds: float) -> int | None:
    """Its exit status, or None if it is still running after that long."""
    with suppress(subprocess.TimeoutExpired):
        process.wait(seconds)
    return process.returncode


def describe_exit(status: int) -> str:
    """The words that follow "its process", such as "was killed by SIGSEGV"."""
    if status >= 0:
        return f"exited with status {status}"
    if status == -signal.SIGKILL:
        return "was killed by SIGKILL, as it is when memory runs out"
    return f"was killed by {signal.Signals(-status).name}"


def last_output(log: Path) -> str:
    """The top of faulthandler's report, where the user's frames are, or else the log's end."""
    lines = log.read_text(errors="replace").strip().splitlines()
    start = next((at for at, line in enumerate(lines) if "Fatal Python error" in line), None)
    if start is None:
        return "\n".join(lines[-25:])
    users = [line for line in lines[start:] if not any(part in line for part in _NOT_THE_USERS)]
    return "\n".join(users[:20])
