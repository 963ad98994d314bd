"""JSON messages between the parent and one worker."""

import json
from multiprocessing.connection import Connection
from typing import Any

# Both ends must be the same release, which the other side of `--dl-against PYTHON` may not be.
PROTOCOL = 1
SETUP_VARIABLE = "DLBENCH_WORKER"

Message = dict[str, Any]


class Channel:
    def __init__(self, descriptor: int) -> None:
        self._connection = Connection(descriptor)
        self.poll, self.close = self._connection.poll, self._connection.close

    def send(self, message: Message) -> None:
        self._connection.send_bytes(json.dumps(message, default=repr, skipkeys=True).encode())

    def receive(self) -> Message:
        """Raises EOFError or ConnectionError once the other end has gone."""
        message: Message = json.loads(self._connection.recv_bytes())
        return message
