"""The bytes that this process has really sent, by the kernel's count for its TCP connections."""

import os
import socket
import stat
import struct
import sys
from collections.abc import Callable
from contextlib import suppress

# In Linux's struct tcp_info: tcpi_notsent_bytes, tcpi_bytes_sent and tcpi_bytes_retrans.
_COUNTERS = struct.Struct("=144xI52xQQ")


def _counts() -> dict[int, int]:
    found = {}
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError, struct.error):
            if stat.S_ISSOCK((status := os.fstat(descriptor)).st_mode):
                with socket.socket(fileno=os.dup(descriptor)) as copy:
                    info = copy.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _COUNTERS.size)
                queued, sent, again = _COUNTERS.unpack(info)
                found[status.st_ino] = queued + sent - again
    return found


def sent_during(run: Callable[[], object]) -> int | None:
    """None where the system does not tell."""
    if sys.platform != "linux":
        run()
        return None
    before = _counts()
    run()
    after = _counts()
    return sum(count - before.get(inode, 0) for inode, count in after.items()) if after else None
