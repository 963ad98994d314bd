"""All-reduce algorithms over a communicator's send and receive.

Each takes the communicator, a flat tensor to sum in place, and the ranks that take part.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from pytest_dlbench.communication import Communicator
from pytest_dlbench.errors import DlbenchError, unknown

Members = Sequence[int]
Algorithm = Callable[[Communicator, Any, Members], None]


def _pieces(x: Any, count: int) -> list[Any]:
    """Views of nearly equal length."""
    return [x[a:b] for a, b in pairwise(len(x) * at // count for at in range(count + 1))]


def library(link: Communicator, x: Any, members: Members) -> None:
    """The all-reduce that the engine has itself."""
    link.allreduce(x, None if len(members) == link.size else sorted(members))


def ring(link: Communicator, x: Any, members: Members) -> None:
    """Each piece goes round once to be summed, and once more to be handed out."""
    count = len(members)
    me = members.index(link.rank)
    right, left = members[(me + 1) % count], members[me - 1]
    pieces = _pieces(x, count)
    spare = link.empty(len(x) // count + 1, x)
    for step in range(count - 1):
        target = pieces[(me - step - 1) % count]
        link.exchange(pieces[(me - step) % count], right, spare[: len(target)], left)
        target += spare[: len(target)]
    for step in range(count - 1):
        link.exchange(pieces[(me + 1 - step) % count], right, pieces[(me - step) % count], left)


def halving_doubling(link: Communicator, x: Any, members: Members) -> None:
    """Partners halve what they sum, then double what they hold, in log n steps each.

    Ranks beyond a power of two hand their tensor to another first, and get the sum back.
    """
    me = members.index(link.rank)
    power = 1 << (len(members).bit_length() - 1)
    if me >= power:
        link.send(x, members[me - power])
        link.receive(x, members[me - power])
        return
    extra = members[me + power] if me + power < len(members) else None
    spare = link.empty(len(x), x)
    if extra is not None:
        link.receive(spare, extra)
        x += spare
    steps = []
    kept = x
    for bit in (1 << shift for shift in reversed(range(power.bit_length() - 1))):
        lower, upper = _pieces(kept, 2)
        given, kept = (lower, upper) if me & bit else (upper, lower)
        partner = members[me ^ bit]
        link.exchange(given, partner, spare[: len(kept)], partner)
        kept += spare[: len(kept)]
        steps.append((partner, given, kept))
    for partner, given, kept in reversed(steps):
        link.exchange(kept, partner, given, partner)
    if extra is not None:
        link.send(x, extra)


def _broadcast(link: Communicator, x: Any, members: Members) -> None:
    if link.rank != members[0]:
        link.receive(x, members[0])
        return
    for other in members[1:]:
        link.send(x, other)


def _gather_sum(link: Communicator, x: Any, members: Members) -> None:
    if link.rank != members[0]:
        link.send(x, members[0])
        return
    spare = link.empty(len(x), x)
    for other in members[1:]:
        link.receive(spare, other)
        x += spare


def gather_broadcast(link: Communicator, x: Any, members: Members) -> None:
    """The first rank takes every tensor, sums them, and sends the sum back."""
    _gather_sum(link, x, members)
    _broadcast(link, x, members)


@dataclass(frozen=True)
class TwoLevel:
    """An all-reduce `within` each host, and then `across` their first ranks.

    On one host, each half of the ranks stands for a host.
    """

    within: Algorithm
    across: Algorithm

    def __call__(self, link: Communicator, x: Any, members: Members) -> None:
        hosts = [link.hosts[rank] for rank in members]
        if len(set(hosts)) == 1:
            hosts = [2 * index // len(members) for index in range(len(members))]
        groups: dict[int, list[int]] = {}
        for host, rank in zip(hosts, members, strict=True):
            groups.setdefault(host, []).append(rank)
        own = groups[hosts[members.index(link.rank)]]
        if self.within is gather_broadcast:
            _gather_sum(link, x, own)  # Only the first rank needs the host's sum.
        else:
            self.within(link, x, own)
        if link.rank == own[0]:
            self.across(link, x, [group[0] for group in groups.values()])
        _broadcast(link, x, own)


two_level = TwoLevel(gather_broadcast, gather_broadcast)

_NAMES: dict[str, Algorithm] = {
    "xring": ring,
    "rechd": halving_doubling,
    "pscpu": gather_broadcast,
    "psgpu": gather_broadcast,
    "nccl": library,
    "collective": library,
    "hierarchical_copy": two_level,
}
_UNITS = {"": 1, "k": 2**10, "m": 2**20, "g": 2**30}
_MOST_SHARDS = 1024


class Spec:
    """scout's `all_reduce_spec`, such as "pscpu:2k:pscpu#2:64k:xring": an algorithm by size.

    Attributes:
        limits: The most elements that each algorithm but the last takes.
    """

    def __init__(self, text: str) -> None:
        self.__name__ = text
        parts = [part.strip().lower() for part in text.split(":")]
        try:
            if len(parts) % 2 == 0:
                raise ValueError("it ends with a limit")
            self._choices = list(map(_choice, parts[::2]))
            self.limits = list(map(_limit, parts[1::2]))
            if any(a >= b for a, b in pairwise(self.limits)):
                raise ValueError("its limits do not rise")
        except (ValueError, DlbenchError) as error:
            raise DlbenchError(
                f"The all_reduce_spec {text!r} cannot be read: {str(error).rstrip('.')}. "
                "Write ALG[#SHARDS](:LIMIT:ALG[#SHARDS])*, as in pscpu:2k:xring."
            ) from None

    def choose(self, elements: int) -> tuple[Algorithm, int]:
        """The algorithm for a tensor of this size, and how many shards it is cut into."""
        return self._choices[sum(elements > limit for limit in self.limits)]

    def __call__(self, link: Communicator, x: Any, members: Members) -> None:
        """Each shard has another rank in first place, and so another server or leader."""
        algorithm, shards = self.choose(len(x))
        for index, piece in enumerate(_pieces(x, shards)):
            turn = index % len(members)
            algorithm(link, piece, [*members[turn:], *members[:turn]])


def _choice(text: str) -> tuple[Algorithm, int]:
    names, marked, shards = text.partition("#")
    if marked and not (shards.isdecimal() and 1 <= int(shards) <= _MOST_SHARDS):
        raise ValueError(f"{shards!r} is no number of shards from 1 to {_MOST_SHARDS}")
    levels = names.split("/", 1)
    for name in levels:
        if name not in _NAMES:
            raise unknown("algorithm", name, _NAMES)
    found = [_NAMES[name] for name in levels]
    algorithm = TwoLevel(*found) if len(found) > 1 else found[0]
    return algorithm, int(shards or 1)


def _limit(text: str) -> int:
    if not (match := re.fullmatch(r"(\d+)([kmg]?)", text)):
        raise ValueError(f"{text!r} is no limit such as 512 or 64k")
    return int(match[1]) * _UNITS[match[2]]
