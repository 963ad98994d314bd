"""This process as one of several ranks."""

import json
import os
import socket
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from pytest_dlbench import frameworks
from pytest_dlbench.benchmark.ranks import network_addresses
from pytest_dlbench.communication import Communicator, RankInfo, SupportsCollectives
from pytest_dlbench.errors import CannotRun, DlbenchError
from pytest_dlbench.results.records import from_json, to_json
from pytest_dlbench.settings import physical_cores, usable_cores


class OutOfStep(DlbenchError):
    """The ranks shared values at different points of a test."""

    def __init__(self, shared: Sequence[tuple[str, Any]]) -> None:
        places = "; ".join(f"rank {rank} is at {label!r}" for rank, (label, _) in enumerate(shared))
        super().__init__(f"The ranks are out of step: {places}.")


@dataclass(frozen=True)
class _Location:
    """Where a rank runs. Two network namespaces are two hosts to an engine, but one machine."""

    machine: str
    host: str
    cores: list[int]
    interfaces: list[network_addresses.Interface]


class World:
    """All the ranks of this process's group.

    `allgather` goes through whatever started them, and never through a test's engine.
    """

    def __init__(self, rank: int, size: int, allgather: Callable[[str], list[str]]) -> None:
        self.rank = rank
        self.size = size
        self._allgather = allgather
        self.last_shared: list[tuple[str, Any]] = []  # Each rank's label and value.
        self._communicators: dict[tuple[str, str], Communicator] = {}

    def share(self, value: Any, label: str) -> list[Any]:
        """Every rank's value. Raises `OutOfStep` unless all of them give the same label."""
        texts = self._allgather(json.dumps([label, value]))
        self.last_shared = [json.loads(text) for text in texts]
        if any(other != label for other, _ in self.last_shared):
            raise OutOfStep(self.last_shared)
        return [value for _, value in self.last_shared]

    @cached_property
    def _locations(self) -> list[_Location]:
        machine = socket.gethostname()
        network = ""
        with suppress(OSError):
            machine += Path("/proc/sys/kernel/random/boot_id").read_text()
            network = os.readlink("/proc/self/ns/net")
        cores = os.sched_getaffinity(0) if sys.platform == "linux" else range(usable_cores())
        own = _Location(
            machine, machine + network, sorted(cores), network_addresses.outward_interfaces()
        )
        return [from_json(_Location, one) for one in self.share(to_json(own), "joining")]

    @cached_property
    def rank_info(self) -> RankInfo:
        names = [location.host for location in self._locations]
        distinct = list(dict.fromkeys(names))
        hosts = tuple(distinct.index(name) for name in names)
        address, interface = network_addresses.loopback()
        if len(distinct) > 1:
            interfaces = [location.interfaces for location in self._locations]
            address, interface = network_addresses.route(interfaces, hosts, self.rank)
        return RankInfo(self.rank, self.size, self.share, hosts, address, interface)

    @property
    def host_count(self) -> int:
        return len(set(self.rank_info.hosts))

    def _on_same_machine(self, rank: int) -> list[int]:
        """With that rank itself."""
        machines = [location.machine for location in self._locations]
        return [other for other, machine in enumerate(machines) if machine == machines[rank]]

    @property
    def local_rank(self) -> int:
        return self._on_same_machine(self.rank).index(self.rank)

    @property
    def threads(self) -> int:
        """This rank's fair share of the cores that it may use."""
        own = set(self._locations[self.rank].cores)
        near = self._on_same_machine(self.rank)
        sharing = [rank for rank in near if own.intersection(self._locations[rank].cores)]
        return max(physical_cores() // len(sharing), 1)

    def shares_cores(self, threads: int) -> bool:
        """Whether some machine has no core to spare for the engine, beyond its ranks' threads."""
        for near in map(self._on_same_machine, range(self.size)):
            cores = {core for rank in near for core in self._locations[rank].cores}
            if len(near) > 1 and len(near) * threads >= len(cores):
                return True
        return False

    def communicator(self, framework: str, device: str) -> Communicator | None:
        """None for a framework that has only training schemes."""
        module = frameworks.distributed(framework)
        if not isinstance(module, SupportsCollectives):
            return None
        key = framework, device
        if key not in self._communicators:
            self._communicators[key] = module.open_communicator(self.rank_info, device)
        return self._communicators[key]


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
