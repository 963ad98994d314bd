"""The default process group, and its collectives."""

import os
import tempfile
from collections.abc import Callable, Sequence
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from pytest_dlbench.communication import Communicator, RankInfo
from pytest_dlbench.frameworks.torch.tensors import native_device

# torch 2.13 renamed these two.
_ALLGATHER = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_REDUCE_SCATTER = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
_launchers_store: list[Any] = []


def launcher_channel(rank: int, size: int) -> Callable[[str], list[str]]:
    """An allgather through torchrun's store, which keeps these messages apart from a test's."""
    store, _, _ = next(dist.rendezvous("env://", rank, size))
    store = dist.PrefixStore(f"dlbench{os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store)
    _launchers_store.append(store)
    rounds = count()

    def allgather(text: str) -> list[str]:
        now = next(rounds)
        store.set(f"{now}/{rank}", text)
        found = [store.get(f"{now}/{other}").decode() for other in range(size)]
        store.delete_key(f"{now - 1}/{rank}")  # Whoever has come this far has read it.
        return found

    return allgather


def versions() -> dict[str, str]:
    return {}


def _join(site: RankInfo) -> None:
    if site.interface:
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            if site.on_one_host or variable not in os.environ:
                os.environ[variable] = site.interface
    store = _open_store(site)
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
    dist.init_process_group(backend, store=store, rank=site.rank, world_size=site.size)


def _open_store(site: RankInfo) -> dist.Store:
    """Where the ranks find each other. Rank 0 makes it, unless torchrun has."""
    if _launchers_store:
        return dist.PrefixStore("group", _launchers_store[0])
    if site.on_one_host:
        # A TCPStore would listen on every interface.
        path = None
        if site.rank == 0:
            path = str(Path(tempfile.mkdtemp(dir=os.environ.get("DLBENCH_SCRATCH")), "store"))
        return dist.FileStore(site.share(path, "store")[0], site.size)
    if site.rank == 0:
        store = dist.TCPStore(site.address, 0, site.size, is_master=True, wait_for_workers=False)
        site.share([site.address, store.port], "store")
        return store
    address, port = site.share(None, "store")[0]
    return dist.TCPStore(address, port, site.size)


@cache
def _subgroup(world: Any, engine: str, members: tuple[int, ...]) -> Any:
    """A group of some ranks. Only its members call this, so `dist.new_group` cannot make it.

    That names a group by how many this process has made. Members that have been in different
    numbers of groups would each wait for the others under another name.
    """
    store = dist.PrefixStore(
        f"dlbench-{engine}-{members}", dist.distributed_c10d._get_default_store()
    )
    kind: Any = dist.ProcessGroupGloo if engine == "gloo" else dist.ProcessGroupNCCL
    return kind(store, members.index(world.rank()), len(members))


def open_communicator(site: RankInfo, device: str) -> Communicator:
    return TorchCommunicator(site, device)


class TorchCommunicator:
    """The collectives of torch's default process group.

    An empty tensor never reaches the engine, since gloo can hang on one.
    """

    def __init__(self, site: RankInfo, device: str) -> None:
        self.rank, self.size, self.hosts = site.rank, site.size, site.hosts
        self.name = "gloo" if device == "cpu" else "nccl"
        self._device = native_device(device)
        if device != "cpu":
            torch.cuda.set_device(self._device)
        if not dist.is_initialized():
            _join(site)
        self.native = dist.group.WORLD
        self._token = torch.zeros(1, device=self._device)
        # NCCL wants every rank in a group's first call.
        self.barrier()

    def empty(self, count: int, like: Tensor) -> Tensor:
        return like.new_empty(count)

    def barrier(self) -> None:
        dist.all_reduce(self._token)
        self._token.item()

    def allreduce(self, x: Tensor, members: Sequence[int] | None = None) -> None:
        if not x.numel():
            return
        if members is None:
            dist.all_reduce(x)
        elif len(members) > 1:
            _subgroup(self.native, self.name, tuple(sorted(members))).allreduce([x]).wait()

    def broadcast(self, x: Tensor, root: int) -> None:
        if x.numel():
            dist.broadcast(x, root)

    def allgather(self, out: Tensor, x: Tensor) -> None:
        if x.numel():
            _ALLGATHER(out, x)

    def reduce_scatter(self, out: Tensor, x: Tensor) -> None:
        if x.numel():
            _REDUCE_SCATTER(out, x)

    def alltoall(self, out: Tensor, x: Tensor) -> None:
        if x.numel():
            dist.all_to_all_single(out, x)

    def send(self, x: Tensor, to: int) -> None:
        if x.numel():
            dist.send(x, to)

    def receive(self, out: Tensor, source: int) -> None:
        if out.numel():
            dist.recv(out, source)

    def exchange(self, x: Tensor, to: int, out: Tensor, source: int) -> None:
        operations = []
        if out.numel():
            operations.append(dist.P2POp(dist.irecv, out, source))
        if x.numel():
            operations.append(dist.P2POp(dist.isend, x, to))
        if operations:
            for work in dist.batch_isend_irecv(operations):
                work.wait()
