"""A private network with nothing but loopback, for engines that listen on every interface."""

import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import cache

# Brings loopback up with SIOCSIFFLAGS, says so, and keeps the namespace until its input ends.
_KEEP_NAMESPACE = """
import fcntl, socket, struct, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 0x41))
print(flush=True)
sys.stdin.read()
"""
# How to make it and how to enter it: with privileges, and inside a user namespace without.
_UNSHARE_AND_NSENTER_OPTIONS = (
    ((), ()),
    (("--user", "--map-current-user", "--keep-caps"), ("--user", "--preserve-credentials")),
)


class PrivateNetwork:
    """A network namespace. A command after `prefix` runs in it.

    Making one raises OSError if the system permits none.
    """

    def __init__(self, environment: Mapping[str, str] | None = None) -> None:
        for make, enter in _UNSHARE_AND_NSENTER_OPTIONS:
            self._holder = subprocess.Popen(
                ["unshare", *make, "--net", sys.executable, "-I", "-S", "-c", _KEEP_NAMESPACE],
                env=environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
            )
            self.prefix = ["nsenter", f"--target={self._holder.pid}", *enter, "--net"]
            if self._holder.stdout and self._holder.stdout.readline():
                return
            self.close()
        raise OSError("unshare is not permitted")

    def close(self) -> None:
        self._holder.communicate()


@cache
def is_available() -> bool:
    with suppress(OSError):
        PrivateNetwork().close()
        return True
    return False
