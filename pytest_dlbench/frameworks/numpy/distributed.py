"""MPI, through mpi4py. Importing this module starts it."""

import time
from collections.abc import Callable, Sequence

import mpi4py
import numpy as np
from mpi4py import MPI

from pytest_dlbench.adapter import Array
from pytest_dlbench.communication import Communicator, RankInfo
from pytest_dlbench.errors import DlbenchError

# Long enough to leave the core idle, and short beside any sample.
_POLL_SECONDS = 0.0002


def launcher_channel(rank: int, size: int) -> Callable[[str], list[str]]:
    """An allgather under mpiexec, on a communicator that keeps it apart from a test's messages."""
    _require_size(size)
    own = MPI.COMM_WORLD.Dup()

    def allgather(text: str) -> list[str]:
        # MPI waits by spinning, which would take a core from a rank that is still being timed.
        arrived = own.Ibarrier()
        while not arrived.Test():
            time.sleep(_POLL_SECONDS)
        found: list[str] = own.allgather(text)
        return found

    return allgather


def _require_size(size: int) -> None:
    if MPI.COMM_WORLD.size != size:
        raise DlbenchError(
            f"mpiexec started {size} ranks, and mpi4py sees {MPI.COMM_WORLD.size}. Use the "
            "mpiexec of the MPI library that mpi4py loads."
        )


def versions() -> dict[str, str]:
    vendor, version = MPI.get_vendor()
    return {"mpi4py": mpi4py.__version__, vendor: ".".join(map(str, version))}


def open_communicator(site: RankInfo, device: str) -> Communicator:
    return MpiCommunicator(site)


class MpiCommunicator:
    """The collectives of MPI's world, on NumPy arrays."""

    name = "mpi"

    def __init__(self, site: RankInfo) -> None:
        _require_size(site.size)
        self.rank, self.size, self.hosts = site.rank, site.size, site.hosts
        self.native = MPI.COMM_WORLD
        self._groups: dict[tuple[int, ...], MPI.Intracomm] = {}

    def empty(self, count: int, like: Array) -> Array:
        return np.empty(count, like.dtype)

    def barrier(self) -> None:
        self.native.Barrier()

    def allreduce(self, x: Array, members: Sequence[int] | None = None) -> None:
        group = self._group(tuple(members)) if members else self.native
        group.Allreduce(MPI.IN_PLACE, x)

    def _group(self, members: tuple[int, ...]) -> MPI.Intracomm:
        if members not in self._groups:
            self._groups[members] = self.native.Create_group(self.native.group.Incl(members))
        return self._groups[members]

    def broadcast(self, x: Array, root: int) -> None:
        self.native.Bcast(x, root)

    def allgather(self, out: Array, x: Array) -> None:
        self.native.Allgather(x, out)

    def reduce_scatter(self, out: Array, x: Array) -> None:
        self.native.Reduce_scatter_block(x, out)

    def alltoall(self, out: Array, x: Array) -> None:
        self.native.Alltoall(x, out)

    def send(self, x: Array, to: int) -> None:
        self.native.Send(x, to)

    def receive(self, out: Array, source: int) -> None:
        self.native.Recv(out, source)

    def exchange(self, x: Array, to: int, out: Array, source: int) -> None:
        self.native.Sendrecv(x, to, recvbuf=out, source=source)
