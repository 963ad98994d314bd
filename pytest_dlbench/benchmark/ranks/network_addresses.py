"""The network address at which the other ranks reach this one."""

import ipaddress
import os
import socket
from collections.abc import Sequence

import psutil

from pytest_dlbench.errors import DlbenchError

# An interface's name, and its address with the subnet, as in "10.0.0.2/24".
Interface = tuple[str, str]


def _interfaces() -> list[tuple[str, ipaddress.IPv4Interface]]:
    up = {name for name, state in psutil.net_if_stats().items() if state.isup}
    return [
        (name, ipaddress.IPv4Interface(f"{one.address}/{one.netmask or 32}"))
        for name, addresses in psutil.net_if_addrs().items()
        for one in addresses
        if name in up and one.family == socket.AF_INET
    ]


def loopback() -> tuple[str, str | None]:
    """The address, and the name of its interface."""
    return "127.0.0.1", next((name for name, address in _interfaces() if address.is_loopback), None)


def outward_interfaces() -> list[Interface]:
    """If the user has named an interface, only that."""
    named = os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")
    found = [(name, str(address)) for name, address in _interfaces() if not address.is_loopback]
    return [(name, address) for name, address in found if name in named] or found


def route(
    interfaces: Sequence[Sequence[Interface]], hosts: Sequence[int], rank: int
) -> tuple[str, str]:
    """A rank's address and interface, on a subnet that all the hosts have.

    `interfaces` and `hosts` go by rank. A subnet where two hosts have the same address is private
    to each, as Docker's bridge is.
    """
    subnets = [_by_subnet(own) for own in interfaces]
    for subnet in subnets[0]:
        addresses = {own[subnet][0] for own in subnets if subnet in own}
        if len(addresses) == len(set(hosts)):
            return subnets[rank][subnet]
    if all(len(own) == 1 for own in subnets):
        return next(iter(subnets[rank].values()))
    raise DlbenchError(
        "The hosts have no subnet in common. Set GLOO_SOCKET_IFNAME to the interface to use."
    )


def _by_subnet(interfaces: Sequence[Interface]) -> dict[ipaddress.IPv4Network, tuple[str, str]]:
    subnets = {}
    for name, text in interfaces:
        address = ipaddress.IPv4Interface(text)
        subnets[address.network] = str(address.ip), name
    return subnets
