"""In a fork server: imports the frameworks, and then forks a worker each time that it is told to.

It runs none of the project's code and no operator, so it has no thread pool and no GPU context.
"""

import gc
import os
import sys
from contextlib import suppress

import msgspec
import psutil
from threadpoolctl import ThreadpoolController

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
    blas = ThreadpoolController().select(user_api="blas")
    threaded = "pytest" if _has_lasting_threads() else None
    while True:
        order = parent.receive()
        if isinstance(order, Preload) and not threaded:
            frameworks.add(order.framework)
            threaded = order.framework.name if _has_lasting_threads() else None
        elif isinstance(order, WaitForExit):
            parent.send(ExitStatus(_exit_status(order)))
        elif isinstance(order, Fork):
            channel = parent.receive_descriptor()
            gc.freeze()  # A collection in a worker would write to every page, and so copy it.
            pid = None if threaded else os.fork()
            if pid == 0:
                parent.close()
                _enter(order)
                # NumPy's threads stop for a fork, and spin when they start again. Setting their
                # number starts them now, and not during the first test.
                blas.limit(limits=1).restore_original_limits()
                setup = msgspec.structs.replace(order.setup, channel=channel, parent=server)
                return setup, frameworks
            os.close(channel)
            parent.send(Forked(pid, threaded))


def _enter(order: Fork) -> None:
    os.chdir(order.folder)
    os.environ.clear()
    os.environ.update(order.environment)
    with open(order.log, "ab") as log:
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
            os.dup2(log.fileno(), stream.fileno())


def _has_lasting_threads() -> bool:
    """A child has none of its parent's other threads, and might wait for them for ever.

    They are counted after a fork, because a pool that allows forking stops just before one.
    """
    if not (pid := os.fork()):
        os._exit(0)
    os.waitpid(pid, 0)
    return psutil.Process().num_threads() > 1


def _exit_status(order: WaitForExit) -> int | None:
    with suppress(psutil.TimeoutExpired):
        status = psutil.Process(order.pid).wait(order.seconds)
        return None if status is None else int(status)
    return None
