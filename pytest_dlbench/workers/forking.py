"""In a fork server: imports the frameworks, and then forks a worker each time that it is told to.

It runs none of the project's code and no operator, so it has no thread pool and no GPU context.
"""

import gc
import os
import signal
import sys
from contextlib import suppress

import msgspec
import psutil

from pytest_dlbench.workers import parent_link
from pytest_dlbench.workers.messages import (
    Channel,
    ExitStatus,
    Fork,
    Forked,
    Preload,
    WaitForExit,
    WorkerSetup,
)
from pytest_dlbench.workers.preloading import PreloadedFrameworks


def serve() -> tuple[WorkerSetup, PreloadedFrameworks]:
    """Returns only in a new worker, which has its own folder, environment, output and channel."""
    parent = parent_link.connect(parent_link.read_setup())
    assert isinstance(parent, Channel)
    frameworks = PreloadedFrameworks()
    server = os.getpid()
    while True:
        order = parent.receive()
        if isinstance(order, Preload):
            frameworks.add(order.framework)
        elif isinstance(order, WaitForExit):
            parent.send(ExitStatus(_exit_status(order)))
        elif isinstance(order, Fork):
            channel = parent.receive_descriptor()
            gc.freeze()  # A collection in a worker would write to every page, and so copy it.
            if not (pid := os.fork()):
                parent.close()
                _enter(order)
                setup = msgspec.structs.replace(order.setup, channel=channel, parent=server)
                return setup, frameworks
            os.close(channel)
            parent.send(Forked(_unless_threads_were_lost(pid)))


def _enter(order: Fork) -> None:
    os.chdir(order.folder)
    os.environ.clear()
    os.environ.update(order.environment)
    with open(order.log, "ab") as log:
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
            os.dup2(log.fileno(), stream.fileno())


def _unless_threads_were_lost(pid: int) -> int | None:
    """A child has none of its parent's other threads, and may wait for them for ever.

    They are counted after the fork, because a pool that is made for forking stops just before it.
    """
    if psutil.Process().num_threads() == 1:
        return pid
    os.kill(pid, signal.SIGKILL)
    return None


def _exit_status(order: WaitForExit) -> int | None:
    with suppress(psutil.TimeoutExpired):
        status = psutil.Process(order.pid).wait(order.seconds)
        return None if status is None else int(status)
    return None
