"""How many ranks a test has, and where they run."""

import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

HERE = ("localhost", "127.0.0.1")


@dataclass(frozen=True)
class RankLayout:
    """Tests with equal ones share their ranks.

    Attributes:
        devices: Those that each host's ranks take in order.
        hosts: One for each rank, or none.
        private: Whether it runs in a network of its own.
        only: A test that needs fresh processes.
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


def mpiexec(python: str = sys.executable) -> str | None:
    """The one that was installed beside mpi4py comes first."""
    return shutil.which("mpiexec", path=str(Path(python).parent)) or shutil.which("mpiexec")
