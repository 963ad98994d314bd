"""The all-reduce algorithms, on threads that stand for ranks, and scout's spec."""

import queue
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_dlbench import DlbenchError, algorithms

NAMED = [algorithms.ring, algorithms.halving_doubling, algorithms.gather_broadcast]
SPECS = ["hierarchical_copy", "xring/rechd#2", "pscpu:3:pscpu#2:10:xring#3"]


class Link:
    """A send waits until it is received, as gloo's and MPI's may."""

    def __init__(self, rank, hosts, pipes, sent):
        self.rank, self.size, self.hosts = rank, len(hosts), hosts
        self._pipes, self._sent = pipes, sent

    def empty(self, count, like):
        return np.full(count, np.nan)

    def _post(self, x, to):
        self._sent[self.rank, to] += len(x)
        self._pipes[self.rank, to].put((x.copy(), receipt := queue.Queue()))
        return receipt

    def send(self, x, to):
        self._post(x, to).get(timeout=5)

    def receive(self, out, source):
        x, receipt = self._pipes[source, self.rank].get(timeout=5)
        assert len(x) == len(out)
        out[:] = x
        receipt.put(None)

    def exchange(self, x, to, out, source):
        receipt = self._post(x, to)
        self.receive(out, source)
        receipt.get(timeout=5)


def reduce(algorithm, hosts, length):
    ranks, sent = range(len(hosts)), Counter()
    pipes = defaultdict(queue.Queue, {(a, b): queue.Queue() for a in ranks for b in ranks})
    data = np.random.default_rng(0).integers(1000, size=(len(hosts), length)).astype(float)
    total = data.sum(0)
    with ThreadPoolExecutor(len(hosts)) as pool:
        list(pool.map(lambda r: algorithm(Link(r, hosts, pipes, sent), data[r], [*ranks]), ranks))
    assert (data == total).all()
    return sent


@settings(derandomize=True, deadline=None, max_examples=25, database=None)
@given(hosts=st.lists(st.integers(0, 2), min_size=1, max_size=7), length=st.integers(0, 20))
@pytest.mark.parametrize(
    "algorithm", NAMED + list(map(algorithms.Spec, SPECS)), ids=lambda a: a.__name__
)
def test_every_rank_gets_the_sum(algorithm, hosts, length):
    reduce(algorithm, hosts, length)


def test_each_sends_what_its_name_says():
    one_host = [0] * 4
    assert reduce(algorithms.ring, one_host, 8) == {(r, (r + 1) % 4): 12 for r in range(4)}
    halving = reduce(algorithms.halving_doubling, one_host, 8)
    assert halving == {(r, r ^ bit): 4 * bit for r in range(4) for bit in (1, 2)}
    star = {pair: 8 for r in (1, 2, 3) for pair in ((0, r), (r, 0))}
    assert reduce(algorithms.gather_broadcast, one_host, 8) == star
    hosts = [0, 1, 0, 1]
    across = {pair for pair in reduce(algorithms.two_level, hosts, 8) if sum(pair) % 2}
    assert across == {(0, 1), (1, 0)}


def test_a_limit_is_an_inclusive_count_of_elements():
    spec = algorithms.Spec("pscpu:2k:pscpu#2:64K:xring")
    assert [spec.choose(n) for n in (2048, 2049, 65536, 65537)] == [
        (algorithms.gather_broadcast, 1),
        (algorithms.gather_broadcast, 2),
        (algorithms.gather_broadcast, 2),
        (algorithms.ring, 1),
    ]


@pytest.mark.parametrize(
    "text", ["", "ring", "xring:2k", "xring#0", "xring:2x:nccl", "nccl:9:nccl:9:nccl"]
)
def test_a_bad_spec_is_explained(text):
    with pytest.raises(DlbenchError, match=r"cannot be read: .*Write ALG"):
        algorithms.Spec(text)
