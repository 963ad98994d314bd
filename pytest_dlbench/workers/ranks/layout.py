"""How many ranks a test has, and where they run."""

import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

HERE = ("localhost", "127.0.0.1")
# However short their timeout is, since ranks all import their framework at once.
SECONDS_TO_START = 300.0


@dataclass(frozen=True)
class RankLayout:
    """How many ranks a test has, and where. Tests with equal layouts share their processes.

    Attributes:
        devices: Those that each host's ranks take in order.
        hosts: One for each rank, or none.
        private: Whether it runs in a network of its own.
        only: The id of a test that needs fresh processes, which no other may share.
        trains: Training pins the allocator for good, and the other tests leave it alone.
    """

    framework: str
    ranks: int
    devices: tuple[str, ...]
    hosts: tuple[str, ...] = ()
    private: bool = False
    only: str | None = None
    trains: bool = False

    @property
    def over_mpi(self) -> bool:
        return self.framework == "numpy"

    @property
    def has_other_hosts(self) -> bool:
        return any(host not in HERE for host in self.hosts)


def mpiexec(python: str = sys.executable) -> str | None:
    """The path of mpiexec. One that was installed beside mpi4py comes before the system's."""
    return shutil.which("mpiexec", path=str(Path(python).parent)) or shutil.which("mpiexec")
