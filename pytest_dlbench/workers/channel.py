"""JSON messages between the parent and one worker."""

import json
import socket
import struct
from multiprocessing.connection import Connection
from typing import Any

# Both ends must be the same release, which the other side of `--dl-against PYTHON` may not be.
PROTOCOL = 2
SETUP_VARIABLE = "DLBENCH_WORKER"
_STALLED = 30

Message = dict[str, Any]


class Channel:
    def __init__(self, descriptor: int, for_writing: int | None = None) -> None:
        self.reader = Connection(descriptor)
        self._writer = self.reader if for_writing is None else Connection(for_writing)
        self.poll, self.close = self.reader.poll, self.reader.close

    @classmethod
    def of(cls, connected: socket.socket) -> "Channel":
        """A peer that stops in the middle of a message counts as gone, and cannot hang this end."""
        connected.setblocking(True)
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            connected.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", _STALLED, 0))
        return cls(connected.detach())

    def send(self, message: Message) -> None:
        self._writer.send_bytes(json.dumps(message, default=repr, skipkeys=True).encode())

    def receive(self) -> Message:
        """Raises EOFError or ConnectionError once the other end has gone."""
        message: Message = json.loads(self.reader.recv_bytes())
        return message
