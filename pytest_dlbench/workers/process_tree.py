"""Everything that descends from a process, even what has left its group or lost its parent."""

import secrets
from contextlib import suppress

import psutil


class ProcessTree:
    """The processes that have inherited a mark. Start the first one with `environment`."""

    def __init__(self) -> None:
        self._mark = f"DLBENCH_TREE_{secrets.token_hex(8)}"
        self.environment = {self._mark: "1"}

    def members(self) -> list[psutil.Process]:
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if self._mark in process.environ():
                    found += [process, *process.children(recursive=True)]
        return found

    def kill(self) -> None:
        """Kill them all. That takes passes, since one may start another while they are listed."""
        for _ in range(20):
            if not (members := self.members()):
                return
            for process in members:
                with suppress(psutil.Error):
                    process.kill()
