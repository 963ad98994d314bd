"""Everything that descends from a process, even what has left its group or lost its parent."""

import secrets
from contextlib import suppress

import psutil


class ProcessTree:
    """Start the first process with `environment`. The rest inherit the mark that it holds."""

    def __init__(self) -> None:
        self._mark = f"DLBENCH_FAMILY_{secrets.token_hex(8)}"
        self.environment = {self._mark: "1"}

    def members(self) -> list[psutil.Process]:
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if self._mark in process.environ():
                    found += [process, *process.children(recursive=True)]
        return found

    def kill(self) -> None:
        """More than once, since a member may start another while they are listed."""
        for _ in range(20):
            if not (members := self.members()):
                return
            for process in members:
                with suppress(psutil.Error):
                    process.kill()
