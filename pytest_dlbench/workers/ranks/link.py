"""A rank's end of the channel to its parent."""

import faulthandler
import os
import queue
import signal
import socket
import sys
import threading
import traceback
from contextlib import suppress

from pytest_dlbench.workers.channel import Channel, Message

MPI_RANK = ("PMI_RANK", "OMPI_COMM_WORLD_RANK", "PMIX_RANK")
_PLUMBING = ("/_pytest/", "/pluggy/", "/contextlib.py", "<string>", "/pytest_dlbench/plugin/")


def main_stack() -> list[str]:
    frames = traceback.extract_stack(sys._current_frames()[threading.main_thread().ident or 0])
    kept = [frame for frame in frames if not any(part in frame.filename for part in _PLUMBING)]
    return traceback.format_list(kept[-12:])


class Link:
    """A thread listens, so that a rank which hangs can say where, and ends with its parent."""

    def __init__(self, setup: Message) -> None:
        if "socket" in setup:
            self.rank = int(next(os.environ[name] for name in MPI_RANK if name in os.environ))
            (connection := socket.socket(socket.AF_UNIX)).connect(setup["socket"])
            self._channel = Channel(connection.detach())
            self._channel.send({"rank": self.rank})
        else:
            # Standard input and output are all that ssh carries.
            self.rank, self._channel = setup["rank"], Channel(os.dup(0), os.dup(1))
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            os.dup2(2, 1)
        self._patience = 2 * setup["timeout"] + 600 if setup.get("remote") else None
        self._orders: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._sending, self._log = threading.Lock(), os.dup(2)
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                if "where" in (order := self._channel.receive()):
                    self.send({"stack": main_stack()})
                else:
                    self._orders.put(order)
        if os.getpgid(0) == os.getpid():
            os.killpg(0, signal.SIGKILL)
        os._exit(1)

    def send(self, message: Message) -> None:
        with self._sending:
            self._channel.send(message)
        self._arm()

    def receive(self) -> Message:
        if self._patience:
            faulthandler.cancel_dump_traceback_later()
        order = self._orders.get()
        self._arm()
        return order

    def _arm(self) -> None:
        """On another host, nothing else can end a rank that hangs with the interpreter's lock."""
        if self._patience:
            faulthandler.dump_traceback_later(self._patience, file=self._log, exit=True)

    def allgather(self, text: str) -> list[str]:
        self.send({"share": text})
        shared: list[str] = self.receive()["shared"]
        return shared
