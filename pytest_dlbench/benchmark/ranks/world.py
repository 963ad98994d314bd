"""This process as one of several ranks."""

import ipaddress
import json
import os
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import psutil

from pytest_dlbench import frameworks
from pytest_dlbench.communication import Communicator, RankInfo, SupportsCollectives
from pytest_dlbench.errors import CannotRun, DlbenchError
from pytest_dlbench.settings import physical_cores, usable_cores


class OutOfStep(DlbenchError):
    """The ranks met at different points."""

    def __init__(self, met: Sequence[tuple[str, Any]]) -> None:
        places = "; ".join(f"rank {rank} is at {label!r}" for rank, (label, _) in enumerate(met))
        super().__init__(f"The ranks are out of step: {places}.")


class World:
    """`allgather` goes through whatever started the ranks, and never through a test's engine."""

    def __init__(self, rank: int, size: int, allgather: Callable[[str], list[str]]) -> None:
        self.rank, self.size, self._allgather = rank, size, allgather
        self.last_met: list[tuple[str, Any]] = []  # Each rank's label and value.
        self._communicators: dict[tuple[str, str], Communicator] = {}

    def share(self, value: Any, label: str) -> list[Any]:
        met = self.last_met = [
            json.loads(text) for text in self._allgather(json.dumps([label, value]))
        ]
        if any(other != label for other, _ in met):
            raise OutOfStep(met)
        return [value for _, value in met]

    @cached_property
    def _places(self) -> list[dict[str, Any]]:
        # Two network namespaces are two hosts to an engine, and one machine to its cores.
        machine, network = socket.gethostname(), ""
        with suppress(OSError):
            machine += Path("/proc/sys/kernel/random/boot_id").read_text()
            network = os.readlink("/proc/self/ns/net")
        allowed = getattr(os, "sched_getaffinity", lambda _: range(usable_cores()))(0)
        own = {"machine": machine, "host": machine + network, "cores": sorted(allowed)}
        return self.share(own | {"addresses": _addresses()}, "joining")

    @cached_property
    def site(self) -> RankInfo:
        names = [place["host"] for place in self._places]
        hosts = tuple(list(dict.fromkeys(names)).index(name) for name in names)
        address, interface = _loopback()
        if any(hosts):
            address, interface = _route([p["addresses"] for p in self._places], hosts, self.rank)
        return RankInfo(self.rank, self.size, self.share, hosts, address, interface)

    def _neighbours(self, rank: int) -> list[int]:
        """Those on its machine, itself included."""
        machines = [place["machine"] for place in self._places]
        return [other for other, machine in enumerate(machines) if machine == machines[rank]]

    @property
    def local_rank(self) -> int:
        return self._neighbours(self.rank).index(self.rank)

    @property
    def threads(self) -> int:
        """This rank's fair share of the cores that it may use."""
        own = set(self._places[self.rank]["cores"])
        rivals = [r for r in self._neighbours(self.rank) if own & set(self._places[r]["cores"])]
        return max(physical_cores() // len(rivals), 1)

    def shares_cores(self, threads: int) -> bool:
        """Whether some machine has no core to spare for the engine, beyond its ranks' threads."""
        for near in map(self._neighbours, range(self.size)):
            allowed = {core for rank in near for core in self._places[rank]["cores"]}
            if near[1:] and len(near) * threads >= len(allowed):
                return True
        return False

    def communicator(self, framework: str, device: str) -> Communicator | None:
        """None for a framework that has only training schemes."""
        module = frameworks.distributed(framework)
        if (
            isinstance(module, SupportsCollectives)
            and (framework, device) not in self._communicators
        ):
            self._communicators[framework, device] = module.open_communicator(self.site, device)
        return self._communicators.get((framework, device))


@dataclass(frozen=True)
class Ranks:
    """What `dl_ranks` gives. `device` is this rank's own, such as "cpu" or "cuda1"."""

    world: World
    framework: str
    device: str

    @classmethod
    def join(cls, world: World, framework: str, devices: Sequence[str]) -> "Ranks":
        """Each machine's ranks take `devices` in order, unless they are the CPU."""
        index = 0 if devices[0] == "cpu" else world.local_rank
        if any(world.share(index >= len(devices), "devices")):
            raise CannotRun("a host has more ranks than GPUs, and NCCL ranks cannot share one")
        world.communicator(framework, devices[index])
        return cls(world, framework, devices[index])

    @property
    def rank(self) -> int:
        return self.world.rank

    @property
    def size(self) -> int:
        return self.world.size

    @property
    def communicator(self) -> Communicator:
        if found := self.world.communicator(self.framework, self.device):
            return found
        raise CannotRun(f"{self.framework} runs training schemes on ranks, and no functions")

    def share(self, value: Any = None, label: str = "share") -> list[Any]:
        """Every rank's value, which has to be fit for JSON. It waits for them all."""
        return self.world.share(value, label)


def _interfaces() -> list[tuple[str, ipaddress.IPv4Interface]]:
    up = {name for name, state in psutil.net_if_stats().items() if state.isup}
    return [
        (name, ipaddress.IPv4Interface(f"{one.address}/{one.netmask or 32}"))
        for name, addresses in psutil.net_if_addrs().items()
        for one in addresses
        if name in up and one.family == socket.AF_INET
    ]


def _loopback() -> tuple[str, str | None]:
    return "127.0.0.1", next((name for name, at in _interfaces() if at.is_loopback), None)


def _addresses() -> list[tuple[str, str]]:
    """If the user has named an interface, only that."""
    named = os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")
    found = [(name, str(at)) for name, at in _interfaces() if not at.is_loopback]
    return [pair for pair in found if pair[0] in named] or found


def _route(every: Sequence[Sequence[Any]], hosts: Sequence[int], rank: int) -> tuple[str, str]:
    """On a subnet that all hosts have. One where two have the same address is private to each."""
    subnets = [
        {
            at.network: (str(at.ip), name)
            for name, text in own
            if (at := ipaddress.ip_interface(text))
        }
        for own in every
    ]
    for subnet in subnets[0]:
        if len({own[subnet][0] for own in subnets if subnet in own}) == len(set(hosts)):
            return subnets[rank][subnet]
    if all(len(own) == 1 for own in subnets):
        return next(iter(subnets[rank].values()))
    raise DlbenchError(
        "The hosts have no subnet in common. Set GLOO_SOCKET_IFNAME to the interface to use."
    )
