"""Each engine's collectives over message sizes, and all-reduce by other algorithms."""

import pytest

from pytest_dlbench import algorithms

pytestmark = pytest.mark.dlbench(ranks=2, phases="forward")

ENGINES = pytest.mark.parametrize(
    "engine",
    [
        pytest.param("c10d", marks=pytest.mark.dlbench(frameworks="torch")),
        pytest.param("mpi", marks=pytest.mark.dlbench(frameworks="numpy")),
    ],
)
SIZES = {"64B": 2**6, "16kB": 2**14, "256kB": 2**18, "4MB": 2**22}
LARGE = {"64MB": 2**26, "256MB": 2**28}
ALGORITHMS = {
    "ring": algorithms.ring,
    "halving_doubling": algorithms.halving_doubling,
    "gather_broadcast": algorithms.gather_broadcast,
    "two_level": algorithms.two_level,
    "by_size": "pscpu:2k:pscpu#2:64k:xring",
}
ON_GPUS = pytest.mark.dlbench(by_default=["cuda"])


@ENGINES
@pytest.mark.parametrize("size", [*SIZES, *(pytest.param(size, marks=ON_GPUS) for size in LARGE)])
@pytest.mark.parametrize(
    "name", ["allreduce", "broadcast", "allgather", "reduce_scatter", "alltoall", "sendrecv"]
)
def test_collective(dlbench, name, size, engine):
    dlbench.collective(name, (SIZES | LARGE)[size])


@ENGINES
@pytest.mark.dlbench(ranks=[2, 4])
def test_rank_to_rank(dlbench, dl_size, engine):
    dlbench.collective("pairs", dl_size.pick(2**20, 2**26))


@ENGINES
@pytest.mark.dlbench(ranks=[2, 3, 4])
@pytest.mark.parametrize("name", ALGORITHMS)
def test_allreduce_algorithm(dlbench, dl_size, name, engine):
    dlbench.collective("allreduce", dl_size.pick(2**20, 2**26), algorithm=ALGORITHMS[name])
