"""Starts, pauses, watches and ends every worker, be it one process or a group of ranks."""

import signal
import time
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Generic, TypeVar

from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.workers.forker import Forker
from pytest_dlbench.workers.messages import (
    Answer,
    Finished,
    Hello,
    OtherRelease,
    Quit,
    ToWorker,
)
from pytest_dlbench.workers.processes import (
    LoneProcess,
    WorkerCommand,
    WorkerDied,
    WorkerProcesses,
    describe_exit,
)
from pytest_dlbench.workers.ranks import blame
from pytest_dlbench.workers.ranks.layout import SECONDS_TO_START
from pytest_dlbench.workers.ranks.processes import ChildRanks, MpiRanks
from pytest_dlbench.workers.watchdog import GRACE_SECONDS, Replies, Watchdog

_OTHER_RELEASE = "it has another release of pytest-dlbench. Install the same in both"

Key = TypeVar("Key", bound=Hashable)


def start_processes(command: WorkerCommand) -> WorkerProcesses:
    """Start a worker afresh."""
    layout = command.rank_layout
    if layout is None:
        return LoneProcess(command)
    if layout.over_mpi:
        return MpiRanks(command, layout)
    return ChildRanks(command, layout)


class Worker:
    """One process, or a group of ranks that answers as one. It is paused between its orders.

    Attributes:
        seconds_to_start: From its processes' start to its Hello.
    """

    def __init__(
        self, command: WorkerCommand, processes: WorkerProcesses, progress: Callable[[str], None]
    ) -> None:
        self.alive = True
        self.seconds_to_start = 0.0
        self._started = time.monotonic()
        self._timeout = command.timeout
        self._has_ranks = command.rank_layout is not None
        self._processes = processes
        self._watchdog = Watchdog(processes, progress)

    def wait_for_hello(self) -> Hello:
        seconds = self._timeout
        if self._has_ranks:
            seconds = max(seconds, SECONDS_TO_START)
        try:
            self._processes.connect(seconds)
            hello = self._answer(seconds)
        except OtherRelease:
            self.kill()
            raise WorkerDied(_OTHER_RELEASE) from None
        except WorkerDied:
            self.kill()
            raise
        assert isinstance(hello, Hello)
        self.seconds_to_start = time.monotonic() - self._started
        return hello

    def ask(self, order: ToWorker) -> Answer:
        """Let it run until it has answered. Raises WorkerDied if it crashes or hangs."""
        self._send(order)
        answer = self._answer(self._timeout)
        if not isinstance(answer, Finished):
            return answer
        if self._has_ranks and answer.failure:
            self.kill()  # A collective that was left half done must not meet the next test.
        elif answer.is_retired:
            self.dismiss()
            self.kill(patient=True)
        return answer

    def dismiss(self) -> None:
        """Let it tear its fixtures down and exit. `kill(patient=True)` waits for that."""
        if self.alive:
            self._send(Quit())

    def kill(self, patient: bool = False) -> None:
        if self.alive:
            self._processes.end(patient)
            self.alive = False

    def _send(self, order: ToWorker) -> None:
        self._processes.resume()
        self._watchdog.send(order)

    def _answer(self, seconds: float) -> Answer:
        replies = self._watchdog.wait(seconds)
        if (answer := replies.common_answer) is not None:
            # A framework's idle threads spin, and would take cores from whoever is next.
            self._processes.pause()
            return answer
        try:
            raise self._death(replies, seconds)
        finally:
            self.kill()

    def _death(self, replies: Replies, seconds: float) -> WorkerDied:
        if self._has_ranks:
            return WorkerDied(blame.explain(replies, self._processes, self._watchdog, seconds))
        status = self._processes.exit_status(0, seconds=1)
        if status is None:
            how = f"gave no answer in {seconds:g} s (--dl-timeout)"
            self._processes.abort(0)
            self._processes.exit_status(0, GRACE_SECONDS)
        else:
            how = describe_exit(status)
        message = f"its process {how}.\n{self._processes.output(0)}".strip()
        return WorkerDied(message, out_of_memory=status == -signal.SIGKILL)


class Supervisor(Generic[Key]):
    """Keeps at most one worker for each key. As a context manager, it leaves none behind.

    Attributes:
        hellos: What the last worker for each key had collected, even if it has ended since.
    """

    def __init__(
        self,
        command_for: Callable[[Key], WorkerCommand],
        progress: Callable[[str], None],
        start_processes: Callable[[WorkerCommand], WorkerProcesses] = start_processes,
        forker: Forker | None = None,
    ) -> None:
        self._forker = forker
        self._command_for = command_for
        self._progress = progress
        self._start_processes = start_processes
        self._workers: dict[Key, Worker] = {}
        self.hellos: dict[Key, Hello] = {}

    def __enter__(self) -> "Supervisor[Key]":
        return self

    def __exit__(self, *exception: object) -> None:
        self.kill_all()

    def start(self, *keys: Key) -> None:
        """Start those of the workers that are not running, all at once, and wait for them."""
        commands = {key: self._command_for(key) for key in keys if not self._is_running(key)}
        try:
            if self._forker and self._fork(commands, self._forker):
                return
        except WorkerDied as death:
            self.kill(commands)
            self._start_afresh(commands)  # This raises if forking was not to blame.
            assert self._forker
            for command in commands.values():
                self._forker.give_up(command, str(death).splitlines()[0].rstrip("."))
            return
        self._start_afresh(commands)

    def _fork(self, commands: Mapping[Key, WorkerCommand], forker: Forker) -> bool:
        """False if they have to start afresh. Workers that take turns all start in the same way."""
        while all(map(forker.can_fork, commands.values())):
            for command in commands.values():
                forker.prepare(command)
            for key, command in commands.items():
                self._workers[key] = Worker(command, forker.fork(command), self._progress)
            hellos = {key: self._workers[key].wait_for_hello() for key in commands}
            if forker.accepts([(commands[key], hello) for key, hello in hellos.items()]):
                self.hellos |= hellos
                return True
            self.kill(commands)
        return False

    def _start_afresh(self, commands: Mapping[Key, WorkerCommand]) -> None:
        try:
            for key, command in commands.items():
                self._workers[key] = Worker(command, self._start_processes(command), self._progress)
            for key in commands:
                self.hellos[key] = self._workers[key].wait_for_hello()
        except WorkerDied as death:
            name = commands[key].name
            raise DlbenchError(f"The worker for {name} did not start: {death}") from None

    def worker(self, key: Key) -> Worker:
        """The worker for `key`, which is started if it is not running."""
        self.start(key)
        return self._workers[key]

    def tests(self, key: Key) -> Collection[str]:
        """The ids of the benchmarks that the last worker for `key` collected, if one has run."""
        return dict.fromkeys(self.hellos[key].tests) if key in self.hellos else {}

    def dismiss(self, keep: Collection[Key] = ()) -> None:
        """End the workers, but for those to `keep`, once they have torn their fixtures down."""
        leaving = [worker for key, worker in self._workers.items() if key not in keep]
        for worker in leaving:
            worker.dismiss()
        for worker in leaving:
            worker.kill(patient=True)

    def kill_all(self) -> None:
        self.kill(self._workers)

    def kill(self, keys: Collection[Key]) -> None:
        for key in keys:
            if key in self._workers:
                self._workers[key].kill()

    def _is_running(self, key: Key) -> bool:
        return key in self._workers and self._workers[key].alive
