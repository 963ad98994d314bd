"""What crosses between the parent and a worker."""

import json
import math
import socket
from multiprocessing.connection import Connection
from typing import get_args

import pytest

from pytest_dlbench.results.records import Stall
from pytest_dlbench.timing import KnownBehaviour
from pytest_dlbench.workers import messages
from pytest_dlbench.workers.messages import CallDescription, Channel, OtherRelease, WorkerSetup

CALL = CallDescription("torch-cpu", ["list", []], "f", {"n": "1"}, True, False, 7)
EXAMPLES = [
    messages.RunTest("a", known=KnownBehaviour(0.1, 3, Stall(10, 0.1, 0.4, True), False)),
    messages.Preload(messages.FrameworkImport("torch", {"SET": "1", "REMOVED": None})),
    messages.Fork(messages.WorkerSetup([], {}, True, None, None, None, False), {}, "/a", "/b"),
    messages.Forked(None, "onnxruntime"),
    messages.WaitForExit(7, 0.5),
    messages.ExitStatus(-9),
    messages.RunTest("a.py::test", turn_seconds=0.008, todays_call=CALL),
    messages.TakeTurn(3),
    messages.EndTurns(),
    messages.Quit(),
    messages.Gathered(["a", "b"]),
    messages.SendStack(),
    messages.Hello(["a.py::test"], {"b.py": messages.CollectionError("ImportError", True)}),
    messages.Heartbeat("checking"),
    messages.Ready(CALL),
    messages.Samples([(0.001, 0.0), (0.002, 0.5)], 1),
    messages.Finished([{"when": "call"}], "failed", summary="no", call=CALL),
    messages.RankConnected(1, 99),
    messages.Gather("a"),
    messages.Stack(["frame"]),
]


@pytest.fixture
def ends():
    pair = [Channel.over_socket(end) for end in socket.socketpair()]
    yield pair
    for channel in pair:
        channel.close()


def test_every_kind_of_message_arrives_as_it_was_sent(ends):
    assert {type(message) for message in EXAMPLES} == set(get_args(messages.Message))
    for message in EXAMPLES:
        ends[0].send(message)
        assert ends[1].receive() == message


def test_a_report_may_hold_anything(ends):
    report = {"inf": math.inf, "output": "\udcff", "own": range(2), (1, 2): "odd key"}
    ends[0].send(messages.Finished([report], "failed", failure="\udcff"))
    arrived = ends[1].receive()
    assert arrived.reports == [{"inf": math.inf, "output": "\udcff", "own": "range(0, 2)"}]
    assert arrived.failure == "\udcff"


@pytest.mark.parametrize(
    "sent",
    [
        {"protocol": 2, "tests": [], "errors": {}},
        {"rank": 0},
        {"protocol": messages.PROTOCOL + 1, "type": "Unheard"},
    ],
    ids=["an earlier hello", "an earlier MPI rank", "a later message"],
)
def test_another_release_is_told_from_a_broken_message(sent):
    ours, theirs = socket.socketpair()
    channel = Channel.over_socket(ours)
    with Connection(theirs.detach()) as other:
        other.send_bytes(json.dumps(sent).encode())
        with pytest.raises(OtherRelease):
            channel.receive()
        other.send_bytes(b"Welcome to node-b!")
        with pytest.raises(ConnectionError):
            channel.receive()
    with pytest.raises(EOFError):
        channel.receive()
    channel.close()


def test_an_earlier_release_gets_far_enough_to_see_that_this_is_another():
    given = {"arguments": ["-q"], "options": {}, "cwd_on_path": True, "is_commit": False}
    given |= dict.fromkeys(("repository", "files", "changed"))
    given |= {"scratch": "/s", "channel": 5, "parent": 1}
    assert json.loads(WorkerSetup.decode(json.dumps(given)).encode()) == given
    assert json.loads(messages.encode(messages.Hello([], {})))["protocol"] == messages.PROTOCOL
