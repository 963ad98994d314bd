"""Everything that a parent and its worker say to each other, and the channel that carries it.

    parent                           worker
    WorkerSetup (in a variable)  ->
                                 <-  Hello
    RunTest                      ->
                                 <-  Ready, if it is to take turns
    TakeTurn                     ->
                                 <-  Samples
    EndTurns                     ->
                                 <-  Finished, which may also come in place of Ready or Samples
    Quit                         ->

A worker may send a Heartbeat whenever it is busy. The other messages are for ranks, and for a
fork server, which takes Preloads and then answers each Fork and each WaitForExit.
"""

import json
import socket
import struct
from multiprocessing import reduction
from multiprocessing.connection import Connection
from typing import Any, Literal

import msgspec

from pytest_dlbench.timing import KnownBehaviour

# Both ends must be the same release, which the other side of `--dl-against PYTHON` may not be.
# Raise this whenever a message changes.
PROTOCOL = 5
SETUP_VARIABLE = "DLBENCH_WORKER"
_STALLED_SECONDS = 30

Outcome = Literal["passed", "failed", "skipped"]


class WorkerSetup(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a worker is told as it starts.

    A worker of another release has to get as far as its Hello, where the difference is reported.
    So never rename or remove a field, and give a new one a default.

    Attributes:
        arguments: pytest's command line.
        options: Values that override those of the command line.
        repository, files: The user's checkout, and the copy of it that this worker runs.
        changed: A JSON file that lists the files in which the two revisions differ.
        is_commit: Whether the copy comes from a commit, and not from the working tree.
        channel, parent: For a lone worker, its channel's file descriptor and its parent's pid.
        ranks: For a rank, how many there are.
        socket: For a rank that mpiexec starts, where to connect. MPI then gives it its `rank`.
        remote: Whether the rank is on another host.
    """

    arguments: list[str]
    options: dict[str, Any]
    cwd_on_path: bool
    repository: str | None
    files: str | None
    changed: str | None
    is_commit: bool
    scratch: str | None = None
    channel: int | None = None
    parent: int | None = None
    ranks: int | None = None
    rank: int | None = None
    socket: str | None = None
    remote: bool = False
    timeout: float | None = None

    def encode(self) -> str:
        return json.dumps(msgspec.to_builtins(self))

    @classmethod
    def decode(cls, text: str) -> "WorkerSetup":
        return msgspec.convert(json.loads(text), cls)


class CallDescription(msgspec.Struct, frozen=True):
    """What a test gave to dlbench, so that the baseline can be timed on the same.

    Attributes:
        cell: The words of the test's cell, as they stand in its id.
        inputs: The encoded arguments, if they are all that the function works on.
        function: The function's name, if it holds no state and has a name of its own.
        held: The plain values that it holds, as a closure or an object does.
        outside_tests: Whether the repository defines the function, and not in a test file.
        file_changed: Whether the test's file, or a conftest.py, differs between the sides.
        test_checksum: Of the test's own source.
        conftest_changed: Whether a conftest.py is among those files.
    """

    cell: str
    inputs: list[Any] | None
    function: str | None
    held: dict[str, str]
    outside_tests: bool
    file_changed: bool
    test_checksum: int | None
    conftest_changed: bool = False


class CollectionError(msgspec.Struct, frozen=True):
    """Why a worker could not collect a file."""

    text: str
    lacks_dependency: bool


class FrameworkImport(msgspec.Struct, frozen=True):
    """A framework, and the variables that a project sets before its import. None removes one."""

    name: str
    variables: dict[str, str | None]


class _Tagged(msgspec.Struct, frozen=True, tag=True):
    """A message, which names its class in a field called "type"."""


class RunTest(_Tagged, frozen=True):
    """Tells a worker to run one test. `WorkerTask` explains the fields.

    With no `turn_seconds`, the worker measures the test without a pause. With `profile`, it
    profiles the test in its turns, and saves a trace at about that path.
    """

    nodeid: str
    full_check: bool = False
    is_first_process: bool = False
    turn_seconds: float | None = None
    known: KnownBehaviour | None = None
    todays_call: CallDescription | None = None
    renamed: bool = False
    profile: str | None = None
    digests: list[str] = []


class TakeTurn(_Tagged, frozen=True):
    """Tells a waiting test to sample for one turn, starting on `core` if one is given."""

    core: int | None = None


class EndTurns(_Tagged, frozen=True):
    """Tells a waiting test that it has been sampled enough, and is to run to its end."""


class Quit(_Tagged, frozen=True):
    """Tells a worker to tear its fixtures down and exit."""


class Gathered(_Tagged, frozen=True):
    """Answers a Gather with every rank's value, in the order of the ranks."""

    values: list[str]


class SendStack(_Tagged, frozen=True):
    """Asks a rank that seems to hang where it is."""


class Hello(_Tagged, frozen=True):
    """Says that a worker has collected its benchmarks.

    Attributes:
        errors: By the id of their file.
        framework_imports: If it was forked, how a fresh worker would have imported its frameworks.
        fork_obstacle: Why it is not what a fresh worker would be, whatever its server imports.
    """

    tests: list[str]
    errors: dict[str, CollectionError]
    framework_imports: list[FrameworkImport] = []
    fork_obstacle: str | None = None


class Heartbeat(_Tagged, frozen=True):
    """Says that a long test has not hung, and what it is doing."""

    text: str


class Ready(_Tagged, frozen=True):
    """Says that a test is checked and warm, and waits for its first turn."""

    call: CallDescription | None = None


class Samples(_Tagged, frozen=True):
    """One turn's samples, as `timing.Block` describes them, and the core on which it ended."""

    block: list[tuple[float, float]]
    core: int | None = None


class Finished(_Tagged, frozen=True):
    """Says that a test has run from setup to teardown.

    Attributes:
        reports: pytest's, serialised.
        summary: One line on why it did not pass.
        failure: The whole text of its failure.
        foreign_code: How code that is not this side's own came to be loaded, if any was.
        on_todays_inputs: It was given today's inputs in place of its own.
        lacks_dependency: It failed for want of a file or a module.
        profile: Its `SideProfile` as JSON, if it was to take one.
        is_retired: The worker cannot give another test a fair run, as when its GPU is lost.
    """

    reports: list[dict[str, Any]]
    outcome: Outcome
    summary: str | None = None
    failure: str | None = None
    foreign_code: str | None = None
    call: CallDescription | None = None
    on_todays_inputs: bool = False
    lacks_dependency: bool = False
    out_of_memory: bool = False
    profile: str | None = None
    is_retired: bool = False


class RankConnected(_Tagged, frozen=True):
    """Says which of the processes that mpiexec started is on this channel."""

    rank: int
    pid: int


class Gather(_Tagged, frozen=True):
    """Gives one rank's value for a meeting of all the ranks."""

    value: str


class Stack(_Tagged, frozen=True):
    """Answers SendStack with the innermost frames of the rank's main thread."""

    frames: list[str]


class Preload(_Tagged, frozen=True):
    """Tells a fork server to import one more framework."""

    framework: FrameworkImport


class Fork(_Tagged, frozen=True):
    """Tells a fork server to start a worker. The descriptor of the worker's channel follows it."""

    setup: WorkerSetup
    environment: dict[str, str]
    folder: str
    log: str


class Forked(_Tagged, frozen=True):
    """Answers a Fork. It has no `pid` if importing `threaded` has made forking unsafe."""

    pid: int | None
    threaded: str | None = None


class WaitForExit(_Tagged, frozen=True):
    """Tells a fork server to wait for one of its workers, for so many seconds at most."""

    pid: int
    seconds: float | None


class ExitStatus(_Tagged, frozen=True):
    """Answers WaitForExit, with None if the worker is still running."""

    status: int | None


ToWorker = RunTest | TakeTurn | EndTurns | Quit | Gathered | SendStack
# These end a worker's work on an order. It then waits for the next.
Answer = Hello | Ready | Samples | Finished
ForkServerMessage = Preload | Fork | Forked | WaitForExit | ExitStatus
Message = ToWorker | Answer | Heartbeat | RankConnected | Gather | Stack | ForkServerMessage


class OtherRelease(Exception):
    """The other end of a channel is another release of pytest-dlbench."""


def encode(message: Message) -> str:
    # Reports hold infinities, undecodable output and users' own objects. msgspec's encoder would
    # turn the first into null and refuse the second.
    fields = {"protocol": PROTOCOL, **_fields(message)}
    return json.dumps(fields, default=_encodable, skipkeys=True)


def _fields(value: msgspec.Struct) -> dict[str, Any]:
    fields = msgspec.structs.asdict(value)
    if isinstance(value, _Tagged):
        fields["type"] = type(value).__name__
    return fields


def _encodable(value: object) -> object:
    if isinstance(value, KnownBehaviour):
        return msgspec.to_builtins(value)
    return _fields(value) if isinstance(value, msgspec.Struct) else repr(value)


def decode(text: str | bytes) -> Message:
    fields = json.loads(text)
    if not isinstance(fields, dict):
        raise ValueError("a message has to be a JSON object")
    if fields.get("protocol") != PROTOCOL:
        raise OtherRelease
    message: Message = msgspec.convert(fields, Message)
    return message


class Channel:
    """One end of the connection between a parent and one process of a worker."""

    def __init__(self, descriptor: int, for_writing: int | None = None) -> None:
        self._reader = Connection(descriptor)
        self._writer = self._reader if for_writing is None else Connection(for_writing)

    @classmethod
    def over_socket(cls, connected: socket.socket) -> "Channel":
        """A peer that stops in the middle of a message counts as gone, and cannot hang this end."""
        connected.setblocking(True)
        limit = struct.pack("ll", _STALLED_SECONDS, 0)
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            connected.setsockopt(socket.SOL_SOCKET, option, limit)
        return cls(connected.detach())

    def send(self, message: Message) -> None:
        self._writer.send_bytes(encode(message).encode())

    def receive(self) -> Message:
        """Raises EOFError or OSError once the other end has gone, and OtherRelease if it is one."""
        data = self._reader.recv_bytes()
        try:
            return decode(data)
        except (ValueError, msgspec.ValidationError) as error:
            raise ConnectionError(f"The other end sent no message: {error}") from error

    def send_descriptor(self, descriptor: int) -> None:
        """Give the other end a copy of an open file. This needs a channel over a socket."""
        reduction.send_handle(self._writer, descriptor, 0)

    def receive_descriptor(self) -> int:
        return reduction.recv_handle(self._reader)

    def fileno(self) -> int:
        """The descriptor to wait on for a message."""
        return self._reader.fileno()

    def close(self) -> None:
        self._reader.close()
        self._writer.close()
