"""One worker, as its parent sees it. It is stopped whenever it is not being asked something."""

import json
import os
import signal
import socket
import subprocess
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from pytest_dlbench.workers.channel import PROTOCOL, SETUP_VARIABLE, Channel, Message
from pytest_dlbench.workers.revisions.sides import CodeVersion

_GOODBYE_SECONDS = 30


class WorkerDied(Exception):
    """It crashed, hung or could not start. The message ends with its last output."""

    def __init__(self, message: str, out_of_memory: bool = False) -> None:
        super().__init__(message)
        self.out_of_memory = out_of_memory


class Answers(Protocol):
    """A worker, or a crew of ranks."""

    hello: Message

    @property
    def alive(self) -> bool: ...

    def await_hello(self) -> None: ...

    def ask(self, message: Message) -> Message: ...

    def dismiss(self) -> None: ...

    def kill(self, patient: bool = False) -> None: ...


class Worker:
    def __init__(
        self,
        side: CodeVersion,
        program: str,
        folder: Path,
        setup: Message,
        environment: Mapping[str, str],
        timeout: float,
        progress: Callable[[str], None] = lambda text: None,
    ) -> None:
        """`program` is Python source. It finds `setup` and its channel in the environment."""
        self._timeout, self._progress, self.hello = timeout, progress, Message()
        side.scratch.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(dir=side.scratch))
        self._log = scratch / "output"
        ours, theirs = socket.socketpair()
        self._channel = Channel(ours.detach())
        given = {
            **setup,
            "channel": theirs.fileno(),
            "parent": os.getpid(),
            "scratch": str(scratch),
        }
        with theirs, self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [side.python, "-c", program],
                cwd=folder,
                env={
                    **environment,
                    **side.environment,
                    SETUP_VARIABLE: json.dumps(given),
                },
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
            )

    @property
    def alive(self) -> bool:
        return self._process.returncode is None

    def await_hello(self) -> None:
        self.hello = self._answer()
        if self.hello.get("protocol") != PROTOCOL:
            self.kill()
            raise WorkerDied("it has another release of pytest-dlbench. Install the same in both")

    def ask(self, message: Message) -> Message:
        self._signal(signal.SIGCONT)
        with suppress(OSError):  # If it has died, the answer says how.
            self._channel.send(message)
        return self._answer()

    def _answer(self) -> Message:
        try:
            while not self._waits_out():
                answer = self._channel.receive()
                if "alive" in answer:
                    self._progress(answer["alive"])
                    continue
                # Idle framework threads spin, and would take cores from the other side.
                self._signal(signal.SIGSTOP)
                return answer
        except (EOFError, OSError):
            pass
        hung = self._exit_status(seconds=1) is None
        if hung:
            self._signal(signal.SIGABRT)  # faulthandler then writes where it was.
            self._exit_status(seconds=2)
        self.kill()
        how = ending(self._process.returncode)
        how = f"gave no answer in {self._timeout:g} s (--dl-timeout)" if hung else how
        output = self._log.read_text(errors="replace").strip()
        message = f"its process {how}.\n{excerpt(output.splitlines())}".strip()
        raise WorkerDied(message, not hung and self._process.returncode == -signal.SIGKILL)

    def _waits_out(self) -> bool:
        """True if no answer comes. A child of a dead worker can hold the channel open."""
        for _ in range(max(int(self._timeout / 0.25), 1)):
            if self._channel.poll(0.25):
                return False
            if self._process.poll() is not None:
                break
        return True

    def _exit_status(self, seconds: float) -> int | None:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)
        return self._process.returncode

    def dismiss(self) -> None:
        """Let it tear its fixtures down. `kill` waits for that."""
        self._signal(signal.SIGCONT)
        with suppress(OSError):
            self._channel.send({"quit": True})

    def kill(self, patient: bool = False) -> None:
        if patient:
            self._exit_status(_GOODBYE_SECONDS)
        self._signal(signal.SIGKILL)
        self._process.kill()  # In case it has yet to make its process group.
        self._process.wait()
        self._channel.close()

    def _signal(self, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, number)


def ending(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    why = ", as it is when memory runs out" * (status == -signal.SIGKILL)
    return f"was killed by {signal.Signals(-status).name}{why}"


def excerpt(lines: Sequence[str]) -> str:
    """The top of faulthandler's report, where the user's frames are, or else the end."""
    start = next((at for at, line in enumerate(lines) if "Fatal Python error" in line), None)
    if start is None:
        return "\n".join(lines[-25:])
    plumbing = ("/_pytest/", "/pluggy/", "/threading.py", "/multiprocessing/", "Extension modules")
    return "\n".join([line for line in lines[start:] if not any(p in line for p in plumbing)][:20])
