"""In a worker process: its connection to the parent, and how it ends when the parent does."""

import ctypes
import faulthandler
import os
import queue
import signal
import socket
import sys
import threading
import traceback
from contextlib import suppress

from pytest_dlbench.workers.messages import (
    SETUP_VARIABLE,
    Channel,
    Gather,
    Gathered,
    Message,
    OtherRelease,
    RankConnected,
    SendStack,
    Stack,
    WorkerSetup,
)

_PR_SET_PDEATHSIG = 1
_MPI_RANK_VARIABLES = ("PMI_RANK", "OMPI_COMM_WORLD_RANK", "PMIX_RANK")
_NOT_THE_USERS = ("/_pytest/", "/pluggy/", "/contextlib.py", "<string>", "/pytest_dlbench/plugin/")


def read_setup() -> WorkerSetup:
    """Take it out of the environment, where a pytest that a test starts would find it."""
    return WorkerSetup.decode(os.environ.pop(SETUP_VARIABLE))


def connect(setup: WorkerSetup) -> "Channel | RankLink":
    """This process's connection to its parent. From here on, it ends if the parent does."""
    if setup.ranks is not None:
        return RankLink(setup)
    assert setup.channel is not None
    _end_with(setup.parent)
    os.set_inheritable(setup.channel, False)
    return Channel(setup.channel)


def _end_with(parent: int | None) -> None:
    """A stopped process cannot notice that its parent has died, so the system has to.

    Any POSIX system hangs up on an orphaned process group that has a stopped member. Linux will
    also kill a running one.
    """
    os.setpgid(0, 0)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
    if os.getppid() != parent:
        os._exit(1)


class RankLink:
    """A rank's channel, on which a thread listens, so that a rank which hangs can say where."""

    def __init__(self, setup: WorkerSetup) -> None:
        if setup.socket is not None:
            self.rank = _mpi_rank()
            self._channel = _call_back(setup.socket, self.rank)
        else:
            assert setup.rank is not None
            self.rank = setup.rank
            self._channel = _take_over_standard_streams()
        self._exit_after: float | None = None
        if setup.remote and setup.timeout:
            # Well after the parent has given up, and has said why.
            self._exit_after = 2 * setup.timeout + 600
        self._orders: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._sending = threading.Lock()
        self._log = os.dup(2)
        threading.Thread(target=self._listen, daemon=True).start()

    def send(self, message: Message) -> None:
        with self._sending:
            self._channel.send(message)
        self._restart_exit_timer()

    def receive(self) -> Message:
        if self._exit_after:
            faulthandler.cancel_dump_traceback_later()
        order = self._orders.get()
        self._restart_exit_timer()
        return order

    def allgather(self, value: str) -> list[str]:
        """Every rank's value, in the order of the ranks. It waits for them all."""
        self.send(Gather(value))
        answer = self.receive()
        assert isinstance(answer, Gathered)
        return answer.values

    def _listen(self) -> None:
        with suppress(EOFError, OSError, OtherRelease):
            while True:
                order = self._channel.receive()
                if isinstance(order, SendStack):
                    self.send(Stack(main_stack()))
                else:
                    self._orders.put(order)
        # The parent has gone.
        if os.getpgid(0) == os.getpid():
            os.killpg(0, signal.SIGKILL)
        os._exit(1)

    def _restart_exit_timer(self) -> None:
        """On another host, nothing else can end a rank that hangs with the interpreter's lock."""
        if self._exit_after:
            faulthandler.dump_traceback_later(self._exit_after, file=self._log, exit=True)


def _mpi_rank() -> int:
    return int(next(os.environ[name] for name in _MPI_RANK_VARIABLES if name in os.environ))


def _call_back(path: str, rank: int) -> Channel:
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(path)
    channel = Channel(connection.detach())
    channel.send(RankConnected(rank, os.getpid()))
    return channel


def _take_over_standard_streams() -> Channel:
    """They are all that ssh carries. What the test prints goes to standard error instead."""
    channel = Channel(os.dup(0), os.dup(1))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    return channel


def main_stack() -> list[str]:
    """The main thread's innermost frames, without pytest's and the plugin's."""
    frames = traceback.extract_stack(sys._current_frames()[threading.main_thread().ident or 0])
    kept = [one for one in frames if not any(part in one.filename for part in _NOT_THE_USERS)]
    return traceback.format_list(kept[-12:])
