"""How many ranks a test gets, on which devices and hosts, and what keeps them from running."""

import os
from collections import Counter
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest

from pytest_dlbench import frameworks
from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.plugin import options
from pytest_dlbench.plugin.items import Obstacle
from pytest_dlbench.plugin.marker import Marker
from pytest_dlbench.plugin.worker.task import WORKER_TASK
from pytest_dlbench.settings import Cell
from pytest_dlbench.workers.ranks import hosts, launchers, network
from pytest_dlbench.workers.ranks.layout import HERE, RankLayout, mpiexec

_read_hosts_once = cache(hosts.read)


class RankPlanner:
    """Lays out the ranks of the tests that are marked ranks=.

    Attributes:
        launcher: The torchrun or mpiexec that started this pytest, if the user ran it under one.
    """

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self.launcher = None if WORKER_TASK in config.stash else launchers.detect(os.environ)

    def counts(self, marker: Marker) -> Sequence[int]:
        """A host file, a launcher or --dl-ranks overrides the marker, unless that says ranks=1."""
        from_option: list[int] | None = self._config.getoption("dl_ranks")
        if host_names := self._hosts(marker):
            if self.launcher or from_option:
                raise DlbenchError("A host file gives the ranks. Drop --dl-ranks, or the launcher.")
            return [len(host_names)]
        if marker.ranks == (1,):
            return marker.ranks
        if self.launcher:
            return [self.launcher.size]
        return from_option or marker.ranks

    def layout(self, marker: Marker, cell: Cell, count: int, nodeid: str) -> RankLayout | None:
        """None on any GPU but the first, because the first one's test spreads over them all."""
        devices = _devices(marker, cell)
        if cell.device in devices[1:]:
            return None
        host_names = self._hosts(marker)
        is_private = self._needs_private_network(cell.framework, count, host_names)
        # A strategy has to be made before TensorFlow does anything else, so each test starts anew.
        only_test = nodeid if cell.framework == "tensorflow" else None
        trains = cell.phase == "train"
        return RankLayout(cell.framework, count, devices, host_names, is_private, only_test, trains)

    def obstacle(self, layout: RankLayout) -> Obstacle | None:
        reason = (
            self._why_unsupported(layout)
            or self._why_too_few_gpus(layout)
            or self._why_no_mpi(layout)
            or _why_no_private_network(layout)
        )
        return Obstacle(reason) if reason else None

    def _hosts(self, marker: Marker) -> tuple[str, ...]:
        """The host of each rank, or nothing if no host file applies."""
        if marker.hosts:
            return _read_hosts_once(Path(marker.hosts), marker.ranks[0])
        if self._config.getoption("dl_hosts") and marker.ranks != (1,):
            return hosts.read(options.folder(self._config, "dl_hosts"))
        return ()

    def _needs_private_network(self, framework: str, count: int, host_names: Sequence[str]) -> bool:
        # MPI's launcher and TensorFlow's gRPC server listen on every interface, whatever they are
        # told. A single TensorFlow rank starts no server.
        listens_everywhere = framework == "numpy" or (framework == "tensorflow" and count > 1)
        if not listens_everywhere or self.launcher or _has_other_hosts(host_names):
            return False
        return network.is_available() or not self._config.getoption("dl_open_ports")

    def _why_unsupported(self, layout: RankLayout) -> str | None:
        if os.name != "posix":
            return "ranks need a POSIX system"
        if not frameworks.has_distributed(layout.framework):
            return f"{layout.framework} does not run on ranks"
        launcher = self.launcher
        if launcher and layout.ranks != launcher.size:
            return f"it runs in one process, and {launcher.name} has started {launcher.size}"
        return None

    def _why_too_few_gpus(self, layout: RankLayout) -> str | None:
        if self.launcher:
            ranks_on_a_host = self.launcher.local
        else:
            ranks_on_a_host = max(Counter(layout.hosts).values(), default=layout.ranks)
        gpus = len(layout.devices)
        if layout.devices[0] != "cpu" and ranks_on_a_host > gpus:
            return f"{ranks_on_a_host} ranks on a host need a GPU each, and there are {gpus}"
        return None

    def _why_no_mpi(self, layout: RankLayout) -> str | None:
        if not layout.over_mpi:
            return None
        launcher = self.launcher
        if not (find_spec("mpi4py") and (launcher or mpiexec())):
            return "MPI needs `pip install mpi4py mpich`, or mpi4py and a system's mpiexec"
        if _has_other_hosts(layout.hosts) or (launcher and launcher.name != "mpiexec"):
            return "across hosts, MPI's tests run under mpiexec"
        return None


def _why_no_private_network(layout: RankLayout) -> str | None:
    if layout.private and not network.is_available():
        return (
            "its engine listens on every interface, and no private network can be made for it "
            "with unshare. Allow that with --dl-open-ports"
        )
    return None


def _devices(marker: Marker, cell: Cell) -> tuple[str, ...]:
    """The devices that a host's ranks take: the CPU, or every GPU that the marker allows."""
    if cell.device == "cpu":
        return (cell.device,)
    present = frameworks.load(cell.framework).devices()
    gpus = tuple(device for device in present if device != "cpu" and marker.takes_device(device))
    return gpus or (cell.device,)


def _has_other_hosts(host_names: Sequence[str]) -> bool:
    return any(name not in HERE for name in host_names)
