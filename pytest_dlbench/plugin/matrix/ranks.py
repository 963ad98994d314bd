"""How many ranks a test gets, on which devices and hosts, and what keeps it from running."""

import os
from collections import Counter
from collections.abc import Sequence
from functools import cache, cached_property
from importlib.util import find_spec
from pathlib import Path

import pytest

from pytest_dlbench import frameworks
from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.plugin import options
from pytest_dlbench.plugin.marker import ALL, Marker
from pytest_dlbench.plugin.matrix.cells import matches
from pytest_dlbench.plugin.worker.task import WORKER_TASK
from pytest_dlbench.settings import Cell
from pytest_dlbench.workers.ranks import hosts, launchers, network
from pytest_dlbench.workers.ranks.layout import HERE, RankLayout, mpiexec

# MPI's launcher and TensorFlow's gRPC server listen on every interface, whatever they are told.
_LISTEN_EVERYWHERE = ("numpy", "tensorflow")
_read_hosts = cache(hosts.read)


class Formations:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config

    @cached_property
    def launcher(self) -> launchers.Launcher | None:
        return None if WORKER_TASK in self._config.stash else launchers.detect(os.environ)

    def _hosts(self, support: Marker) -> tuple[str, ...]:
        if support.ranks == (1,) and not support.hosts:
            return ()
        if support.hosts:
            return _read_hosts(Path(support.hosts), support.ranks[0])
        named = self._config.getoption("dl_hosts")
        return hosts.read(options.folder(self._config, "dl_hosts")) if named else ()

    def counts(self, support: Marker) -> Sequence[int | None]:
        """A test of one rank means just that. Any other takes the count that the run was given."""
        if not support.ranks:
            return [None]
        if listed := self._hosts(support):
            if self.launcher or self._config.getoption("dl_ranks"):
                raise DlbenchError("A host file gives the ranks. Drop --dl-ranks, or the launcher.")
            return [len(listed)]
        given = [self.launcher.size] if self.launcher else self._config.getoption("dl_ranks")
        return given if given and support.ranks != (1,) else support.ranks

    def of(self, support: Marker, cell: Cell, count: int, nodeid: str) -> RankLayout | None:
        """None for any GPU but the first, since its ranks take them all."""
        devices = [cell.device]
        if cell.device != "cpu":
            present = frameworks.load(cell.framework).devices()[1:]
            devices = [
                d for d in present if support.devices == (ALL,) or matches(d, support.devices)
            ]
            if cell.device in devices[1:]:
                return None
        listed = self._hosts(support)
        local = set(listed) <= set(HERE) and not self.launcher
        private = cell.framework in _LISTEN_EVERYWHERE and local and count > 1
        private = private or (cell.framework == "numpy" and local)
        # A strategy has to be made before TensorFlow does anything else.
        only = nodeid if cell.framework == "tensorflow" else None
        private = private and (
            network.is_available() or not self._config.getoption("dl_open_ports")
        )
        own = tuple(devices or [cell.device])
        return RankLayout(cell.framework, count, own, listed, private, only, cell.phase == "train")

    def obstacle(self, rank_layout: RankLayout) -> str | None:
        launcher, crowd = self.launcher, max(Counter(rank_layout.hosts).values(), default=0)
        if os.name != "posix":
            return "ranks need a POSIX system"
        if not frameworks.has_distributed(rank_layout.framework):
            return f"{rank_layout.framework} does not run on ranks"
        if launcher and rank_layout.ranks != launcher.size:
            return f"it runs in one process, and {launcher.name} has started {launcher.size}"
        gpus, crowd = (
            len(rank_layout.devices),
            launcher.local if launcher else crowd or rank_layout.ranks,
        )
        if rank_layout.devices[0] != "cpu" and crowd > gpus:
            return f"{crowd} ranks on a host need a GPU each, and there are {gpus}"
        if rank_layout.over_mpi:
            if not (find_spec("mpi4py") and (launcher or mpiexec())):
                return "MPI needs `pip install mpi4py mpich`, or mpi4py and a system's mpiexec"
            if set(rank_layout.hosts) - set(HERE) or (launcher and launcher.name != "mpiexec"):
                return "across hosts, MPI's tests run under mpiexec"
        if rank_layout.private and not network.is_available():
            return (
                "its engine listens on every interface, and no private network can be made for it "
                "with unshare. Allow that with --dl-open-ports"
            )
        return None
