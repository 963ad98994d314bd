"""Detects that torchrun or mpiexec started this process."""

from collections.abc import Mapping
from dataclasses import dataclass

_VARIABLES = (
    ("torchrun", "RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
    ("mpiexec", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("mpiexec", "PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"),
)


@dataclass(frozen=True)
class Launcher:
    """The program that started this process as a rank. `local` counts the ranks on this host."""

    name: str
    rank: int
    size: int
    local: int


def detect(environment: Mapping[str, str]) -> Launcher | None:
    """The launcher whose variables are all set, if it has started more than one rank."""
    for name, *variables in _VARIABLES:
        rank, size, local = (environment.get(variable, "") for variable in variables)
        complete = name != "torchrun" or "MASTER_ADDR" in environment
        if complete and rank.isdecimal() and size.isdecimal() and int(size) > 1:
            return Launcher(name, int(rank), int(size), int(local) if local.isdecimal() else 1)
    return None
